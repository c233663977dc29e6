//! Watches the limits that the OS cannot enforce without root: resident memory and disk space.
//!
//! A limit on address space would be the wrong one: threads reserve far more than they use.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};

use super::procfs;
use crate::workspace::Folder;
use crate::{Fault, PerProcess, Usage};

/// At a few GB a second, memory overshoots its limit by some tens of MB between two looks.
const MEMORY_INTERVAL: Duration = Duration::from_millis(10);
const DISK_INTERVAL: Duration = Duration::from_millis(50);
/// Between steps, only the code's background threads can be running.
const IDLE_ROUNDS: u32 = 10;
/// How long a workspace may go on growing past its limit.
const DISK_GRACE: Duration = Duration::from_secs(1);
const MAX_PROCESSES: usize = 128;
const MAX_THREADS: u64 = 1024;

/// Measuring a workspace can be slow, so it has a thread of its own.
static WATCHERS: PerProcess<Mutex<Watchers>> = PerProcess::new(Mutex::default);

type Check = fn(&Watch);

#[derive(Default)]
struct Watchers {
    watched: Vec<Weak<Watch>>,
    threads: Vec<Thread>,
}

/// In bytes.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) memory: u64,
    pub(super) disk: u64,
    pub(super) frame: usize,
    pub(super) subprocesses: bool,
}

pub(super) struct Watch {
    /// `None` once the process has been killed, after which its id may go to another.
    pid: Mutex<Option<Pid>>,
    folder: Arc<Folder>,
    limits: Limits,
    lent_memory: AtomicU64,
    busy: AtomicBool,
    verdict: Mutex<Option<Fault>>,
    disk: Mutex<Disk>,
}

struct Disk {
    used: u64,
    over_since: Option<Instant>,
    /// Measuring takes at most a tenth of the time.
    rest_until: Instant,
}

impl Watch {
    pub(super) fn start(pid: Pid, folder: Arc<Folder>, limits: Limits) -> io::Result<Arc<Self>> {
        let disk = Disk {
            used: folder.measure().unwrap_or(u64::MAX),
            over_since: None,
            rest_until: Instant::now(),
        };
        let watch = Arc::new(Self {
            pid: Some(pid).into(),
            folder,
            limits,
            lent_memory: 0.into(),
            busy: false.into(),
            verdict: None.into(),
            disk: disk.into(),
        });
        let mut watchers = WATCHERS.get().lock();
        let duties: [(Duration, Check); 2] =
            [(MEMORY_INTERVAL, Self::check_memory), (DISK_INTERVAL, Self::check_disk)];
        for (interval, check) in duties.into_iter().skip(watchers.threads.len()) {
            let thread = thread::Builder::new()
                .name("pinfold-watch".into())
                .spawn(move || patrol(interval, check))?;
            watchers.threads.push(thread.thread().clone());
        }
        watchers.watched.push(Arc::downgrade(&watch));
        watchers.threads.iter().for_each(Thread::unpark);
        Ok(watch)
    }

    pub(super) fn begin_request(&self) {
        self.busy.store(true, Ordering::Relaxed);
    }

    /// Returns the limit that the request broke, if it did.
    pub(super) fn end_request(&self) -> Option<Fault> {
        self.busy.store(false, Ordering::Relaxed);
        self.check_disk();
        self.disk.lock().over_since = None;
        self.verdict.lock().take()
    }

    pub(super) fn lend_memory(&self, bytes: u64) {
        self.lent_memory.store(bytes, Ordering::Relaxed);
    }

    /// Why the process was killed, if it was for a limit.
    pub(super) fn verdict(&self) -> Option<Fault> {
        self.verdict.lock().clone()
    }

    pub(super) fn usage(&self) -> Usage {
        let family = self.family();
        let statuses = family.iter().filter_map(|&pid| procfs::status(pid).ok());
        Usage {
            memory: statuses.map(|status| status.resident).sum(),
            cpu: family.iter().filter_map(|&pid| procfs::cpu_time(pid).ok()).sum(),
        }
    }

    pub(super) fn end(&self) {
        *self.pid.lock() = None;
    }

    fn check_memory(&self) {
        let limit = self.limits.memory + self.lent_memory.load(Ordering::Relaxed);
        let family = self.family();
        let statuses = family.iter().filter_map(|&pid| procfs::status(pid).ok());
        let (resident, threads) = statuses.fold((0, 0), |(resident, threads), each| {
            (resident + each.resident, threads + each.threads)
        });
        // Forked processes count the pages that they share once each.
        let proportional =
            || family.iter().filter_map(|&pid| procfs::proportional_size(pid).ok()).sum::<u64>();
        if family.len() > MAX_PROCESSES || threads > MAX_THREADS {
            let fault =
                format!("it started more than {MAX_PROCESSES} processes or {MAX_THREADS} threads");
            self.punish(Fault::Crashed(fault), Signal::KILL);
        } else if resident > limit && (family.len() == 1 || proportional() > limit) {
            self.punish(Fault::OutOfMemory, Signal::KILL);
        }
    }

    /// Only growth past the limit is punished, so that a later step can delete files.
    fn check_disk(&self) {
        let mut disk = self.disk.lock();
        let started = Instant::now();
        if started < disk.rest_until {
            return;
        }
        let named = self.folder.measure().unwrap_or(u64::MAX);
        let used =
            self.family().into_iter().map(procfs::unlinked_size).fold(named, u64::saturating_add);
        let grew = used > disk.used.max(self.limits.disk) || used == u64::MAX;
        disk.used = used;
        disk.rest_until = started + started.elapsed() * 10;
        if grew {
            let defiant = disk.over_since.get_or_insert(started).elapsed() > DISK_GRACE;
            self.punish(Fault::WorkspaceFull, if defiant { Signal::KILL } else { Signal::INT });
        }
    }

    fn family(&self) -> Vec<Pid> {
        match *self.pid.lock() {
            Some(pid) if self.limits.subprocesses => procfs::family(pid, MAX_PROCESSES),
            pid => pid.into_iter().collect(),
        }
    }

    fn punish(&self, fault: Fault, signal: Signal) {
        if let Some(pid) = *self.pid.lock() {
            *self.verdict.lock() = Some(fault);
            kill_process_group(pid, signal).ok();
        }
    }
}

fn patrol(interval: Duration, check: Check) {
    for round in (0..IDLE_ROUNDS).cycle() {
        thread::sleep(interval);
        let mut watchers = WATCHERS.get().lock();
        watchers.watched.retain(|watch| watch.strong_count() > 0);
        let watched = watchers.watched.clone();
        drop(watchers);
        if watched.is_empty() {
            thread::park();
        }
        let due = |watch: &Arc<Watch>| round == 0 || watch.busy.load(Ordering::Relaxed);
        watched.iter().filter_map(Weak::upgrade).filter(due).for_each(|watch| check(&watch));
    }
}
