//! What the daemon does unasked: ends expired sandboxes, and tidies the store.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::http::StatusCode;
use chrono::Utc;
use tokio::time::sleep;

use super::Daemon;
use super::cluster::{Cluster, DEAD, HEARTBEAT};
use super::error::Reply;
use super::hosted::{Hosted, Stillness};
use super::lifecycle::Reason;
use super::locate::Intent;

const REAP_INTERVAL: Duration = Duration::from_millis(500);
const SWEEP_INTERVAL: Duration = Duration::from_mins(10);
pub(super) const RETRY_INTERVAL: Duration = Duration::from_secs(1);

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

    /// For a daemon on its own, whose last run may have been killed: frees the saves that it had
    /// claimed, and deletes those that it had not finished.
    pub(super) async fn free_orphans(&self) -> Reply<()> {
        for (id, (_, parts)) in self.store.last_saves("").await? {
            if let Some(claim) = &parts.claim
                && let Some(run) = self.store.read::<String>(claim).await?
                && Cluster::is_replica(&self.store, &run).await?
            {
                continue;
            }
            match (parts.record, parts.claim) {
                (None, _) => self.store.doom(&id),
                (Some(_), Some(claim)) => self.store.delete(&claim).await?,
                (Some(_), None) => {}
            }
        }
        self.store.do_chores().await;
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
                if !hosted.record.lock().pause_on_timeout {
                    daemon.end(&hosted, "expired").await;
                } else if let Ok(stillness) = hosted.still(daemon.settings.drain_timeout()).await
                    && daemon.save_or_end(&hosted, stillness, Reason::Timeout).await.is_err()
                {
                    sleep(RETRY_INTERVAL).await;
                }
                hosted.is_expiring.store(false, Ordering::Relaxed);
            });
        }
    }

    /// Fails only if the store does, and the sandbox then goes on running.
    pub(super) async fn save_or_end(
        self: &Arc<Self>,
        hosted: &Arc<Hosted>,
        stillness: Stillness,
        reason: Reason,
    ) -> Reply<()> {
        let (daemon, saving) = (Arc::clone(self), Arc::clone(hosted));
        let save = async move { daemon.suspend(&saving, stillness, reason).await };
        match hosted.tenant.spawn(save).await.flatten() {
            Err(_) if hosted.fate().is_some() => {}
            Err(error) if error.status == StatusCode::SERVICE_UNAVAILABLE => return Err(error),
            Err(error) => {
                tracing::error!(id = hosted.id, %error, "a sandbox could not be saved");
                self.end(hosted, "lost").await;
            }
            Ok(()) => {}
        }
        Ok(())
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
}
