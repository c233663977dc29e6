//! Keeps wasmtime's signal handlers in place while guests run.
//!
//! A guest's crash is a signal, which wasmtime turns into a trap. Anything in the process may
//! replace those handlers later, as Python's `faulthandler` does, and the crash would then be the
//! host's. So the newcomer is set aside while a guest runs, and has the signals at all other times.

#![expect(unsafe_code, reason = "signal handlers have no safe interface")]

use std::mem::MaybeUninit;
use std::sync::OnceLock;

use libc::{SIGBUS, SIGFPE, SIGILL, SIGSEGV, c_int};
use parking_lot::Mutex;

const SIGNALS: [c_int; 4] = [SIGSEGV, SIGILL, SIGFPE, SIGBUS];

type Handlers = [libc::sigaction; SIGNALS.len()];

/// A forked child keeps them, since wasmtime installs its handlers only once.
static WASMTIME: OnceLock<Handlers> = OnceLock::new();

pub(super) struct Traps {
    handlers: &'static Handlers,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    running: usize,
    set_aside: Option<Handlers>,
}

impl Traps {
    /// The first call has to follow the creation of an engine, which installs the handlers.
    pub(super) fn new() -> Self {
        let handlers = WASMTIME.get_or_init(|| SIGNALS.map(|signal| swap(signal, None)));
        Self { handlers, state: Mutex::default() }
    }

    pub(super) fn catching<T>(&self, run_guest: impl FnOnce() -> T) -> T {
        // Whatever handles crashes takes this signal, so one look is enough.
        let is_replaced = || swap(SIGSEGV, None).sa_sigaction != self.handlers[0].sa_sigaction;
        let mut state = self.state.lock();
        state.running += 1;
        if is_replaced() {
            state.set_aside = Some(install(self.handlers));
        }
        drop(state);

        let outcome = run_guest();

        let mut state = self.state.lock();
        state.running -= 1;
        if state.running == 0
            && let Some(handlers) = state.set_aside.take()
            && !is_replaced()
        {
            install(&handlers);
        }
        outcome
    }
}

/// Returns the handlers that were there before.
fn install(handlers: &Handlers) -> Handlers {
    std::array::from_fn(|index| swap(SIGNALS[index], Some(&handlers[index])))
}

fn swap(signal: c_int, new: Option<&libc::sigaction>) -> libc::sigaction {
    let mut old = MaybeUninit::zeroed();
    // SAFETY: `new` is null, or was this signal's handler earlier in this process. Zeros are a
    // valid `sigaction`, should the call fail.
    unsafe {
        libc::sigaction(signal, new.map_or(std::ptr::null(), std::ptr::from_ref), old.as_mut_ptr());
        old.assume_init()
    }
}
