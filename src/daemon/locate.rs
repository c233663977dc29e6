//! Finds a sandbox: here, in the store, or on another replica.

use std::sync::Arc;

use super::error::{ApiError, Reply};
use super::hosted::Hosted;
use super::record::{Record, from_now};
use super::store::Standing;
use super::tenant::Tenant;
use super::{Daemon, REPLICA_DIGITS};

/// The life of a sandbox that is resumed by its use, and E2B's default.
pub(super) const DEFAULT_LIFETIME: u32 = 300;

/// What a request needs of a sandbox that is in the store.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Intent {
    /// Only its record.
    Inspect,
    Kill,
    /// It has to run. One that its client has paused stays so, unless it asked otherwise.
    Use,
    /// It has to run, even if it is paused.
    Resume,
}

#[derive(Clone)]
pub(super) enum Place {
    Here(Arc<Hosted>),
    /// It was in the store, and has just been resumed here.
    Resumed(Arc<Hosted>),
    Stored(Arc<Record>),
    /// At this address, or on its way there.
    There(String),
    /// It has to be resumed, and this replica is stopping.
    AnyOther,
    Nowhere,
    /// On a replica that is no more.
    Lost,
}

impl Daemon {
    /// Another tenant's sandbox is nowhere.
    pub(super) fn find_here(&self, tenant: &Arc<Tenant>, id: &str) -> Option<Place> {
        let hosted = self.sandboxes.lock().get(id).cloned()?;
        Some(if Arc::ptr_eq(&hosted.tenant, tenant) { Place::Here(hosted) } else { Place::Nowhere })
    }

    /// It may claim and resume the sandbox, so its future must not be dropped.
    pub(super) async fn locate(
        &self,
        tenant: &Arc<Tenant>,
        id: &str,
        intent: Intent,
    ) -> Reply<Place> {
        if id.len() <= REPLICA_DIGITS
            || id.len() > 64
            || !id.bytes().all(|byte| byte.is_ascii_alphanumeric())
        {
            return Ok(Place::Nowhere);
        }
        let lock = self.store.lock(id).await;
        let place = self.locate_alone(tenant, id, intent).await;
        drop(lock);
        self.store.do_chore(id).await;
        place
    }

    async fn locate_alone(&self, tenant: &Arc<Tenant>, id: &str, intent: Intent) -> Reply<Place> {
        let creator = &id[..REPLICA_DIGITS];
        // Each round that fails has lost a race to another replica, which is progress.
        for _ in 0..4 {
            if let Some(place) = self.find_here(tenant, id) {
                return Ok(place);
            }
            let (generation, record) = match self.store.standing(id).await {
                Ok(Standing::Saved(generation, record)) => (generation, record),
                Ok(Standing::Claimed { replica }) => {
                    return Ok(self.address(&replica).await.unwrap_or(Place::Lost));
                }
                Ok(Standing::Unknown) if creator == self.replica => return Ok(Place::Nowhere),
                Ok(Standing::Unknown) => {
                    return Ok(self.address(creator).await.unwrap_or(Place::Nowhere));
                }
                // Without the store, the best guess is that it has never moved.
                Err(error) => {
                    let url = self.cluster.as_ref().and_then(|cluster| cluster.address(creator));
                    return url.map(Place::There).ok_or(error);
                }
            };
            let is_over = record.has_expired() && !record.pause_on_timeout;
            let is_paused = record.paused || record.has_expired();
            let stays = intent == Intent::Inspect
                || (intent == Intent::Use && is_paused && !record.resume_on_use);
            if record.tenant != tenant.name {
                return Ok(Place::Nowhere);
            } else if stays && !is_over {
                return Ok(Place::Stored(Arc::new(Record {
                    paused: is_paused,
                    ..(*record).clone()
                })));
            } else if self.draining.is_cancelled() && intent != Intent::Kill && !is_over {
                return Ok(Place::AnyOther);
            } else if !self.store.claim(id, generation).await? {
                continue;
            } else if intent == Intent::Kill || is_over {
                self.store.doom(id);
                return Ok(if is_over { Place::Nowhere } else { Place::Stored(record) });
            }
            let end_at = if is_paused { from_now(DEFAULT_LIFETIME) } else { record.end_at };
            let image =
                self.store.fetch(Record { end_at, ..(*record).clone() }, generation).await?;
            let hosted = match self.start(Arc::clone(tenant), image, generation).await {
                Err(error) if error.status == ApiError::MOVED => return Ok(Place::AnyOther),
                started => started?,
            };
            self.store.keep(id, generation, self.cluster.is_some()).await;
            return Ok(if is_paused { Place::Resumed(hosted) } else { Place::Here(hosted) });
        }
        Err(ApiError::unavailable("the sandbox is moving between replicas"))
    }

    async fn address(&self, replica: &str) -> Option<Place> {
        let cluster = self.cluster.as_ref()?;
        if !cluster.knows(replica) {
            cluster.refresh(&self.store).await.ok();
        }
        cluster.address(replica).map(Place::There)
    }
}
