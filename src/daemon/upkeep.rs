//! What the daemon does unasked: ends expired sandboxes, tidies the store, and drains.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use chrono::Utc;
use futures_util::{StreamExt, stream};
use tokio::time::sleep;

use super::Daemon;
use super::cluster::{Cluster, DEAD, HEARTBEAT};
use super::error::{ApiError, Reply};
use super::hosted::Hosted;
use super::lifecycle::Reason;
use super::locate::Intent;

const REAP_INTERVAL: Duration = Duration::from_millis(500);
const SWEEP_INTERVAL: Duration = Duration::from_mins(10);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// Each save in progress is in memory.
const PARALLEL_SAVES: usize = 16;

impl Daemon {
    /// Never ends.
    pub(super) async fn keep_up(self: &Arc<Self>) {
        let reap = async {
            loop {
                sleep(REAP_INTERVAL).await;
                self.reap();
            }
        };
        let beat = async {
            loop {
                self.templates.keep_warm();
                sleep(HEARTBEAT).await;
                self.announce().await.ok();
            }
        };
        // On its own, since a chore can wait for as long as a sandbox takes to resume.
        let chores = async {
            loop {
                sleep(HEARTBEAT).await;
                self.store.do_chores().await;
            }
        };
        let sweep = async {
            loop {
                self.sweep().await.ok();
                sleep(SWEEP_INTERVAL).await;
            }
        };
        tokio::join!(reap, beat, chores, sweep);
    }

    /// For a daemon on its own: frees the saves that its last run had claimed when it was killed.
    pub(super) async fn free_orphans(&self) -> Reply<()> {
        for (_, parts) in self.store.last_saves("").await?.into_values() {
            if let (Some(claim), Some(_)) = (parts.claim, parts.record)
                && let Some(run) = self.store.read::<String>(&claim).await?
                && !Cluster::is_replica(&self.store, &run).await?
            {
                self.store.delete(&claim).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn announce(&self) -> Reply<()> {
        let Some(cluster) = &self.cluster else { return Ok(()) };
        cluster.announce(&self.store, &self.replica, self.draining.is_cancelled()).await?;
        cluster.refresh(&self.store).await
    }

    fn reap(self: &Arc<Self>) {
        let (now, sandboxes) = (Utc::now(), self.sandboxes.lock());
        let is_due = |hosted: &&Arc<Hosted>| {
            hosted.record.lock().end_at <= now && !hosted.is_expiring.swap(true, Ordering::Relaxed)
        };
        for hosted in sandboxes.values().filter(is_due) {
            let (daemon, hosted) = (Arc::clone(self), Arc::clone(hosted));
            self.tasks.spawn(async move {
                if hosted.record.lock().pause_on_timeout {
                    daemon.save_or_end(&hosted, Reason::Timeout).await;
                } else {
                    daemon.end(&hosted, "expired").await;
                }
                hosted.is_expiring.store(false, Ordering::Relaxed);
            });
        }
    }

    /// If it is the store that fails, the sandbox goes on running.
    async fn save_or_end(self: &Arc<Self>, hosted: &Arc<Hosted>, reason: Reason) {
        let (daemon, saving) = (Arc::clone(self), Arc::clone(hosted));
        match hosted
            .tenant
            .spawn(async move { daemon.suspend(&saving, reason).await })
            .await
            .flatten()
        {
            Err(_) if hosted.fate().is_some() => {}
            Err(ApiError { status, .. }) if status.as_u16() == 503 => sleep(RETRY_INTERVAL).await,
            Err(error) => {
                tracing::error!(id = hosted.id, %error, "a sandbox could not be saved");
                self.end(hosted, "lost").await;
            }
            Ok(()) => {}
        }
    }

    /// Deletes what has expired in the store, and what dead replicas have left there.
    async fn sweep(&self) -> Reply<()> {
        for record in self.store.unclaimed().await? {
            if let Some(tenant) =
                self.tenants.by_name(&record.tenant).filter(|_| record.has_expired())
            {
                self.locate(&tenant, &record.id, Intent::Inspect).await?;
            }
        }
        for (id, (_, parts)) in self.store.last_saves("").await? {
            let Some(claim) = parts.claim.filter(|_| Utc::now() - parts.changed > DEAD) else {
                continue;
            };
            let Some(replica) = self.store.read::<String>(&claim).await? else { continue };
            let is_known = self.cluster.as_ref().is_some_and(|cluster| cluster.knows(&replica));
            if replica != self.replica && !is_known {
                self.store.doom(&id);
            }
        }
        Ok(())
    }

    /// Lets running steps finish, and then saves each sandbox for another replica or ends it.
    pub(super) async fn drain(self: &Arc<Self>) {
        self.draining.cancel();
        tracing::info!(sandboxes = self.hosted().len(), "draining");
        let deadline = tokio::time::Instant::now() + self.settings.drain_timeout();
        let empty = async {
            while let sandboxes = self.hosted()
                && !sandboxes.is_empty()
            {
                let room = tokio::sync::Semaphore::new(PARALLEL_SAVES);
                stream::iter(sandboxes)
                    .for_each_concurrent(None, |hosted| self.drain_one(hosted, deadline, &room))
                    .await;
            }
        };
        let _ = tokio::join!(self.announce(), empty);
        while !self.store.do_chores().await && self.cluster.is_some() {
            sleep(RETRY_INTERVAL).await;
        }
    }

    async fn drain_one(
        self: &Arc<Self>,
        hosted: Arc<Hosted>,
        deadline: tokio::time::Instant,
        room: &tokio::sync::Semaphore,
    ) {
        let patience = deadline.saturating_duration_since(tokio::time::Instant::now());
        let reason = match self.cluster {
            Some(_) => Some(Reason::Drain),
            None => hosted.record.lock().pause_on_timeout.then_some(Reason::Timeout),
        };
        // All wait for their steps at once, and only then for their turn to be saved.
        let stillness = hosted.still(patience).await;
        let _room = room.acquire().await;
        if let Some(reason) = reason {
            drop(stillness);
            self.save_or_end(&hosted, reason).await;
        } else {
            self.end(&hosted, "ended with the daemon").await;
        }
    }

    pub(super) async fn leave(&self) {
        if self.cluster.is_some() {
            Cluster::leave(&self.store, &self.replica).await.ok();
        }
    }
}
