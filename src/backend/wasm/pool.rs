//! Instances that are ready for a new sandbox.
//!
//! Most of a new instance's cost is the page faults of its first step. So used instances are reset
//! in place and new ones are warmed up, both by a thread that keeps that work off the caller's.

use std::sync::Once;

use parking_lot::{Condvar, Mutex};
use wasmtime::Result;

use super::guest::Guest;
use super::instance::Instance;

/// Instances that the keeper makes ahead of need.
const SPARE: usize = 2;
/// Instances kept for reuse. Each holds at most 1 MiB once it is reset.
const MAX_KEPT: usize = 16;

pub(super) struct Pool {
    pub(super) guest: Guest,
    shelves: Mutex<Shelves>,
    work: Condvar,
    keeper: Once,
}

#[derive(Default)]
#[expect(clippy::vec_box, reason = "instances come and go in their boxes")]
struct Shelves {
    ready: Vec<Box<Instance>>,
    used: Vec<Box<Instance>>,
    taken: u64,
    /// Whether the keeper should look for spares to make.
    restock: bool,
}

impl Pool {
    pub(super) fn new(guest: Guest) -> Self {
        Self { guest, shelves: Mutex::default(), work: Condvar::new(), keeper: Once::new() }
    }

    pub(super) fn take(&'static self, memory_limit: usize) -> Result<Box<Instance>> {
        let mut shelves = self.shelves.lock();
        let ready = shelves.ready.pop();
        let used = if ready.is_none() { shelves.used.pop() } else { None };
        shelves.taken += 1;
        // A process that runs one sandbox, as the command does, has no use for the keeper.
        let wanted = shelves.taken > 1 && shelves.ready.len() + shelves.used.len() < SPARE;
        shelves.restock |= wanted;
        drop(shelves);
        if wanted {
            self.wake_keeper();
        }
        ready
            .or_else(|| used?.reset(&self.guest).ok())
            .filter(|instance| instance.capacity() <= memory_limit)
            .map_or_else(|| Instance::new(&self.guest), Ok)
    }

    pub(super) fn give_back(&'static self, mut instance: Box<Instance>) {
        let is_detached = instance.detach(&self.guest).is_ok();
        let mut shelves = self.shelves.lock();
        if is_detached && shelves.ready.len() + shelves.used.len() < MAX_KEPT {
            shelves.used.push(instance);
            drop(shelves);
            self.work.notify_one();
        }
    }

    fn wake_keeper(&'static self) {
        self.keeper.call_once(|| {
            // Without the thread, `take` does the work itself.
            std::thread::Builder::new().name("pinfold-pool".into()).spawn(|| self.keep()).ok();
        });
        self.work.notify_one();
    }

    fn keep(&self) -> ! {
        loop {
            let mut shelves = self.shelves.lock();
            self.work
                .wait_while(&mut shelves, |shelves| shelves.used.is_empty() && !shelves.restock);
            let used = shelves.used.pop();
            let short = shelves.ready.len() < SPARE;
            shelves.restock &= used.is_some();
            drop(shelves);

            let instance = used.or_else(|| short.then(|| self.warmed().ok())?);
            if let Some(instance) = instance.and_then(|instance| instance.reset(&self.guest).ok()) {
                let mut shelves = self.shelves.lock();
                shelves.ready.push(instance);
                shelves.restock = shelves.ready.len() < SPARE;
            }
        }
    }

    fn warmed(&self) -> Result<Box<Instance>> {
        let mut instance = Instance::new(&self.guest)?;
        instance.chore("warm", &[])?;
        instance.detach(&self.guest)?;
        Ok(instance)
    }
}
