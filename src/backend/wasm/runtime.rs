//! What all of a process's Wasm sandboxes share: the guest, ready instances and the epoch clock.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::Duration;

use parking_lot::Mutex;
use wasmtime::Engine;

use super::guest;
use super::pool::Pool;
use super::{broken, build};
use crate::{PerProcess, SandboxError};

/// How often a running guest yields, so that its deadline can be checked and other tasks can run.
const TICK: Duration = Duration::from_millis(5);
/// Ticks without any guest running, after which the clock's thread sleeps.
const IDLE_TICKS: u32 = 200;

static RUNTIME: PerProcess<(OnceLock<Runtime>, Mutex<()>)> = PerProcess::new(Default::default);

pub(super) struct Runtime {
    pub(super) pool: Pool,
    clock: Arc<EpochClock>,
    ticker: Thread,
}

#[derive(Default)]
struct EpochClock {
    running: AtomicU32,
    /// Set by each request, and cleared by each tick.
    used: AtomicBool,
}

/// Keeps the clock ticking while a guest runs.
pub(super) struct Ticking(&'static EpochClock);

impl Runtime {
    pub(super) async fn get() -> Result<&'static Self, SandboxError> {
        match RUNTIME.get().0.get() {
            Some(runtime) => Ok(runtime),
            None => crate::setup::blocking(Self::get_blocking).await,
        }
    }

    pub(super) fn get_blocking() -> Result<&'static Self, SandboxError> {
        let (runtime, loading) = RUNTIME.get();
        let _loading = loading.lock();
        match runtime.get() {
            Some(runtime) => Ok(runtime),
            None => Self::load().map(|loaded| runtime.get_or_init(|| loaded)),
        }
    }

    fn load() -> Result<Self, SandboxError> {
        let engine = guest::engine().map_err(broken)?;
        let guest = build::cached_guest(&engine)?;
        let clock = Arc::new(EpochClock::default());
        let shared = Arc::clone(&clock);
        let ticker = thread::Builder::new()
            .name("pinfold-epoch".into())
            .spawn(move || shared.tick(&engine))?;
        Ok(Self { pool: Pool::new(guest), clock, ticker: ticker.thread().clone() })
    }

    pub(super) fn ticking(&'static self) -> Ticking {
        self.clock.running.fetch_add(1, Ordering::SeqCst);
        self.clock.used.store(true, Ordering::Relaxed);
        // Costs nothing unless the thread is parked.
        self.ticker.unpark();
        Ticking(&self.clock)
    }
}

impl EpochClock {
    fn tick(&self, engine: &Engine) -> ! {
        let mut idle = 0;
        loop {
            thread::sleep(TICK);
            engine.increment_epoch();
            let busy =
                self.used.swap(false, Ordering::Relaxed) || self.running.load(Ordering::SeqCst) > 0;
            idle = if busy { 0 } else { idle + 1 };
            if idle >= IDLE_TICKS {
                thread::park();
            }
        }
    }
}

impl Drop for Ticking {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, Ordering::SeqCst);
    }
}
