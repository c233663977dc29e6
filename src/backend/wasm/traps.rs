//! Sees to it that a guest's crash reaches wasmtime.
//!
//! A crash is a signal, which wasmtime turns into a trap. Anything in the process may replace its
//! handlers later, as Python's `faulthandler` does, and the crash would then be the host's. So a
//! dispatcher goes in front of each newcomer, and passes it every signal but a guest's.

#![expect(unsafe_code, reason = "signal handlers have no safe interface")]

use std::cell::Cell;
use std::mem::{MaybeUninit, transmute};
use std::sync::OnceLock;

use libc::{SIGFPE, SIGILL, SIGSEGV, c_int, c_void, sigaction, siginfo_t};

type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// One for each newcomer, since a later one may pass signals on to the dispatcher that it found.
const DISPATCHERS: [Handler; 8] = [
    dispatch::<0>,
    dispatch::<1>,
    dispatch::<2>,
    dispatch::<3>,
    dispatch::<4>,
    dispatch::<5>,
    dispatch::<6>,
    dispatch::<7>,
];

static NEWCOMERS: [OnceLock<sigaction>; DISPATCHERS.len()] = [const { OnceLock::new() }; _];
static WASMTIME: OnceLock<sigaction> = OnceLock::new();

thread_local! {
    static IN_GUEST: Cell<bool> = const { Cell::new(false) };
}

/// To be called right after an engine is made. The first one installs the handlers.
pub(super) fn note_handler() {
    WASMTIME.get_or_init(|| swap(SIGSEGV, None));
}

pub(super) fn catching<T>(run_guest: impl FnOnce() -> T) -> T {
    // Whatever handles crashes takes this signal, so one look is enough.
    if let Some(wasmtime) = WASMTIME.get()
        && reclaim(SIGSEGV, wasmtime)
    {
        reclaim(SIGILL, wasmtime);
        reclaim(SIGFPE, wasmtime);
    }
    IN_GUEST.set(true);
    let outcome = run_guest();
    IN_GUEST.set(false);
    outcome
}

/// Returns whether a newcomer had the signal.
fn reclaim(signal: c_int, wasmtime: &sigaction) -> bool {
    let current = swap(signal, None);
    let dispatchers = DISPATCHERS.map(|dispatcher| dispatcher as usize);
    if current.sa_sigaction == wasmtime.sa_sigaction || dispatchers.contains(&current.sa_sigaction)
    {
        return false;
    }
    let is_its_slot = |slot: &OnceLock<sigaction>| {
        slot.get_or_init(|| current).sa_sigaction == current.sa_sigaction
    };
    let slot = NEWCOMERS.iter().position(is_its_slot);
    let sa_sigaction = slot.map_or(wasmtime.sa_sigaction, |slot| dispatchers[slot]);
    swap(signal, Some(&sigaction { sa_sigaction, ..*wasmtime }));
    true
}

extern "C" fn dispatch<const SLOT: usize>(
    signal: c_int,
    info: *mut siginfo_t,
    context: *mut c_void,
) {
    let Some(next) = if IN_GUEST.get() { &WASMTIME } else { &NEWCOMERS[SLOT] }.get() else {
        return;
    };
    match next.sa_sigaction {
        // The fault repeats on return, and then has its default effect.
        libc::SIG_DFL | libc::SIG_IGN => {
            swap(signal, Some(next));
        }
        // SAFETY: The OS would have called it in the same way, as its flags say.
        address => unsafe {
            if next.sa_flags & libc::SA_SIGINFO == 0 {
                transmute::<usize, extern "C" fn(c_int)>(address)(signal);
            } else {
                transmute::<usize, Handler>(address)(signal, info, context);
            }
        },
    }
}

fn swap(signal: c_int, new: Option<&sigaction>) -> sigaction {
    let mut old = MaybeUninit::zeroed();
    // SAFETY: `new` is null, a dispatcher or an earlier handler of this process. Zeros are a valid
    // `sigaction`, should the call fail.
    unsafe {
        sigaction(signal, new.map_or(std::ptr::null(), std::ptr::from_ref), old.as_mut_ptr());
        old.assume_init()
    }
}
