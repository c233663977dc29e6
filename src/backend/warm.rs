//! Backends started ahead of need, for any config that sets `warm`. Each is handed out once.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::{self, Handle};
use tokio::sync::Notify;

use super::Started;
use crate::{Config, PerProcess};

/// A pool that nothing has been taken from for this long is cleaned up.
const LINGER: Duration = Duration::from_mins(10);

/// Each pool belongs to its keeper's task, so it goes when that task's runtime does.
static POOLS: PerProcess<Mutex<Vec<Weak<Pool>>>> = PerProcess::new(Mutex::default);

struct Pool {
    config: Config,
    /// A backend's connections work only on the runtime that made them.
    runtime: runtime::Id,
    spares: Mutex<VecDeque<Started>>,
    taken: Notify,
}

/// A spare for this config, if one is ready.
pub(super) fn take(config: &Config) -> Option<Started> {
    let pool = find(&POOLS.get().lock(), config)?;
    let mut spares = pool.spares.lock();
    std::iter::from_fn(|| spares.pop_front()).find(|(executor, _)| executor.is_alive())
}

/// Has the config's spares made up to their number, in the background.
pub(super) fn refill(config: &Config) {
    let mut pools = POOLS.get().lock();
    if let Some(pool) = find(&pools, config) {
        return pool.taken.notify_one();
    }
    let pool = Arc::new(Pool {
        config: config.clone(),
        runtime: Handle::current().id(),
        spares: Mutex::default(),
        taken: Notify::new(),
    });
    pools.retain(|pool| pool.strong_count() > 0);
    pools.push(Arc::downgrade(&pool));
    tokio::spawn(keep(pool));
}

fn find(pools: &[Weak<Pool>], config: &Config) -> Option<Arc<Pool>> {
    let runtime = Handle::current().id();
    pools
        .iter()
        .filter_map(Weak::upgrade)
        .find(|pool| pool.runtime == runtime && pool.config == *config)
}

async fn keep(pool: Arc<Pool>) {
    loop {
        // After a failure it waits. The next caller starts a backend itself, and sees the error.
        while pool.spares.lock().len() < pool.config.warm
            && let Ok(spare) = super::start_cold(&pool.config).await
        {
            pool.spares.lock().push_back(spare);
        }
        if tokio::time::timeout(LINGER, pool.taken.notified()).await.is_err() {
            return;
        }
    }
}
