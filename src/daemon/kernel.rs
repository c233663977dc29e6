//! One of a sandbox's kernels, which clients use in turns. E2B calls it a context.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use tokio::sync::{Mutex, OwnedMappedMutexGuard, OwnedMutexGuard};
use tokio_util::sync::CancellationToken;

use super::error::{ApiError, Reply};
use super::record::ContextRecord;
use super::tenant::Share;
use crate::{History, Meter, Sandbox};

pub(super) const HOME: &str = "/home/user";

pub(super) struct Kernel {
    pub(super) id: String,
    pub(super) cwd: String,
    pub(super) history: History,
    pub(super) meter: Option<Arc<dyn Meter>>,
    /// `None` once it is closed.
    seat: Arc<Mutex<Option<Seat>>>,
    /// How often its variables have been lost: before it came to this daemon, and in all.
    earlier_restarts: u64,
    restarts: AtomicU64,
    /// Ends the turn that is running and those that wait. It is replaced once it has been used.
    stop: parking_lot::Mutex<CancellationToken>,
}

pub(super) struct Seat {
    pub(super) sandbox: Sandbox,
    /// That of the last client, or none for the kernel's own settings.
    pub(super) introduction: Vec<Bytes>,
    /// The number of restarts at which it was given that.
    introduced_at: u64,
    _shares: Vec<Share>,
}

/// The sole use of a kernel.
pub(super) struct Turn {
    seat: OwnedMappedMutexGuard<Option<Seat>, Seat>,
    kernel: Arc<Kernel>,
    pub(super) stop: CancellationToken,
}

impl Kernel {
    pub(super) fn new(
        record: ContextRecord,
        mut sandbox: Sandbox,
        shares: Vec<Share>,
    ) -> Reply<Arc<Self>> {
        Ok(Arc::new(Self {
            id: record.id,
            cwd: record.cwd,
            history: sandbox.history(),
            meter: sandbox.handles()?.meter,
            earlier_restarts: record.restarts,
            restarts: record.restarts.into(),
            seat: Arc::new(
                Some(Seat { sandbox, introduction: Vec::new(), introduced_at: 0, _shares: shares })
                    .into(),
            ),
            stop: parking_lot::Mutex::default(),
        }))
    }

    pub(super) fn record(&self) -> ContextRecord {
        ContextRecord {
            id: self.id.clone(),
            cwd: self.cwd.clone(),
            restarts: self.restarts(),
            size: 0,
        }
    }

    pub(super) fn restarts(&self) -> u64 {
        self.restarts.load(Ordering::Relaxed)
    }

    /// Waits behind those who asked before.
    pub(super) async fn turn(self: &Arc<Self>) -> Reply<Turn> {
        let stop = self.stop.lock().clone();
        let seat =
            OwnedMutexGuard::try_map(Arc::clone(&self.seat).lock_owned().await, Option::as_mut);
        let seat = seat.map_err(|_| ApiError::dead("it was killed, or the context was removed"))?;
        Ok(Turn { seat, kernel: Arc::clone(self), stop })
    }

    pub(super) fn stop_turns(&self) {
        std::mem::take(&mut *self.stop.lock()).cancel();
    }

    pub(super) async fn close(&self) {
        self.stop_turns();
        let seat = self.seat.lock().await.take();
        if let Some(mut seat) = seat
            && let Err(error) = seat.sandbox.cleanup().await
        {
            tracing::warn!(%error, "could not clean a kernel up");
        }
    }
}

impl Turn {
    pub(super) fn restarts(&self) -> u64 {
        self.kernel.earlier_restarts + self.sandbox.restarts()
    }

    /// Gives the kernel a client's settings and tools, unless it has them.
    pub(super) async fn introduce(&mut self, requests: &[Bytes]) -> crate::Result<()> {
        self.sandbox.settle().await?;
        let restarts = self.sandbox.restarts();
        if std::mem::replace(&mut self.introduced_at, restarts) != restarts {
            self.introduction.clear();
        }
        if self.introduction != requests {
            // Should this be cut short, the next client starts over.
            self.introduction = unknown_client();
            self.sandbox.introduce(requests).await?;
            self.introduction = requests.into();
        }
        Ok(())
    }
}

/// An introduction that no client has, so that the next one gives its own.
pub(super) fn unknown_client() -> Vec<Bytes> {
    vec![Bytes::new()]
}

/// A path as a new kernel finds it on any backend: on Local, there is no [`HOME`].
pub(super) fn inside_home(path: &str) -> &str {
    let inside =
        std::path::Path::new(path).strip_prefix(HOME).ok().and_then(|inside| inside.to_str());
    inside.map_or(path, |inside| if inside.is_empty() { "." } else { inside })
}

impl Deref for Turn {
    type Target = Seat;

    fn deref(&self) -> &Seat {
        &self.seat
    }
}

impl DerefMut for Turn {
    fn deref_mut(&mut self) -> &mut Seat {
        &mut self.seat
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.kernel.restarts.store(self.restarts(), Ordering::Relaxed);
    }
}
