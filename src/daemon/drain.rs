//! Empties a daemon that is stopping.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::sync::Semaphore;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::Daemon;
use super::cluster::Cluster;
use super::hosted::Hosted;
use super::lifecycle::Reason;
use super::upkeep::RETRY_INTERVAL;

/// Each save in progress is in memory.
const PARALLEL_SAVES: usize = 16;

/// One attempt at all the sandboxes.
struct Round {
    room: Semaphore,
    /// Lets the sandboxes that wait for their turn go on serving.
    store_failed: CancellationToken,
}

impl Daemon {
    /// Lets running steps finish, and then saves each sandbox for another replica or ends it.
    pub(super) async fn drain(self: &Arc<Self>) {
        self.draining.cancel();
        tracing::info!(sandboxes = self.hosted().len(), "draining");
        loop {
            // No step is held up for a store that does not answer.
            let has_store = self.announce().await.is_ok();
            let sandboxes = self.hosted();
            if sandboxes.is_empty() {
                break;
            }
            let round = Round {
                room: Semaphore::new(PARALLEL_SAVES),
                store_failed: CancellationToken::new(),
            };
            if has_store {
                join_all(sandboxes.iter().map(|hosted| self.drain_one(hosted, &round))).await;
            }
            if !has_store || round.store_failed.is_cancelled() {
                sleep(RETRY_INTERVAL).await;
            }
        }
        while !self.store.do_chores().await && self.cluster.is_some() {
            sleep(RETRY_INTERVAL).await;
        }
    }

    async fn drain_one(self: &Arc<Self>, hosted: &Arc<Hosted>, round: &Round) {
        let reason = match self.cluster {
            Some(_) => Some(Reason::Drain),
            None => hosted.record.lock().pause_on_timeout.then_some(Reason::Timeout),
        };
        // All wait for their steps at once, and only then for their turn to be saved.
        let turn = async {
            (hosted.still(self.settings.drain_timeout()).await, round.room.acquire().await)
        };
        let Some((Ok(stillness), _room)) = round.store_failed.run_until_cancelled(turn).await
        else {
            return;
        };
        match reason {
            Some(reason) => {
                if self.save_or_end(hosted, stillness, reason).await.is_err() {
                    round.store_failed.cancel();
                }
            }
            None => self.end(hosted, "ended with the daemon").await,
        }
    }

    pub(super) async fn leave(&self) {
        if self.cluster.is_some() {
            Cluster::leave(&self.store, &self.replica).await.ok();
        }
    }
}
