//! What the backends share whose kernel is a process: interrupt first, and kill only if that fails.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use crate::executor::GRACE;
use crate::{Frame, RemotePythonExecutor};

/// A signal that comes before the request has started is ignored, so it is repeated.
const INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Idle,
    Running,
    Interrupted { first: Instant, last: Instant },
}

impl Phase {
    /// Returns whether there is a request to signal.
    pub(super) fn interrupt(&mut self) -> bool {
        let running = *self == Self::Running;
        if running {
            let now = Instant::now();
            *self = Self::Interrupted { first: now, last: now };
        }
        running
    }

    /// Waits for `event`, or gives `None` when it is time to signal again.
    pub(super) async fn until_reminder<T>(&mut self, event: impl Future<Output = T>) -> Option<T> {
        let Self::Interrupted { last, .. } = self else { return Some(event.await) };
        let due = *last + INTERVAL;
        // A kernel that floods would otherwise never be reminded.
        let outcome = if Instant::now() < due { timeout_at(due, event).await.ok() } else { None };
        if outcome.is_none() {
            *last = Instant::now();
        }
        outcome
    }

    /// Discards the frames of an interrupted request that nobody waited for, which may well have
    /// ended by now.
    pub(super) async fn drain(self, executor: &mut impl RemotePythonExecutor) {
        if let Self::Interrupted { first, .. } = self {
            let patience = (first + GRACE).max(Instant::now() + Duration::from_millis(50));
            let is_midway = |frame: Frame| !frame.kind.ends_request() && Instant::now() < patience;
            timeout_at(patience, async { while executor.receive().await.is_ok_and(is_midway) {} })
                .await
                .ok();
        }
    }
}
