//! What stops a step from outside: its deadlines, and a cancel.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::time::{Sleep, sleep_until};

/// Stops a sandbox's running step, from any thread or task.
#[derive(Debug, Clone, Default)]
pub struct Canceller(Arc<Signal>);

#[derive(Debug, Default)]
struct Signal {
    raised: AtomicBool,
    waiters: Notify,
}

impl Canceller {
    /// Stops the running step as a timeout would. With no step running, it does nothing.
    pub fn cancel(&self) {
        self.0.raised.store(true, Ordering::SeqCst);
        self.0.waiters.notify_waiters();
    }

    pub(super) fn reset(&self) {
        self.0.raised.store(false, Ordering::SeqCst);
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.0.raised.load(Ordering::SeqCst)
    }

    pub(super) async fn cancelled(&self) {
        let notified = self.0.waiters.notified();
        if !self.is_cancelled() {
            notified.await;
        }
    }
}

/// Which limit a step ran into.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Limit {
    Step(Duration),
    Wall(Duration),
}

/// A step's two deadlines. The step's own clock stands still while a tool runs.
pub(super) struct Clock {
    timeout: Duration,
    wall_timeout: Duration,
    step_deadline: Instant,
    wall_deadline: Instant,
    paused_at: Option<Instant>,
}

impl Clock {
    pub(super) fn start(timeout: Duration, wall_timeout: Duration) -> Self {
        let now = Instant::now();
        Self {
            timeout,
            wall_timeout,
            step_deadline: now + timeout,
            wall_deadline: now + wall_timeout,
            paused_at: None,
        }
    }

    pub(super) fn pause(&mut self) {
        self.paused_at.get_or_insert_with(Instant::now);
    }

    pub(super) fn resume(&mut self) {
        if let Some(paused_at) = self.paused_at.take() {
            self.step_deadline += paused_at.elapsed();
        }
    }

    pub(super) fn next_deadline(&self) -> (Instant, Limit) {
        if self.paused_at.is_none() && self.step_deadline <= self.wall_deadline {
            (self.step_deadline, Limit::Step(self.timeout))
        } else {
            (self.wall_deadline, Limit::Wall(self.wall_timeout))
        }
    }
}

/// One timer for a deadline that each tool call moves. Setting one anew costs more than the call.
#[derive(Default)]
pub(super) struct Alarm(Option<Pin<Box<Sleep>>>);

impl Alarm {
    /// Ends at the deadline, or at an earlier one that it was given before.
    pub(super) async fn by(&mut self, deadline: Instant) {
        self.0.take_if(|sleep| sleep.deadline() > deadline.into());
        self.0.get_or_insert_with(|| Box::pin(sleep_until(deadline.into()))).await;
        self.0 = None;
    }
}
