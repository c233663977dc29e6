//! All that the guest can reach outside its memory: the part of WASI 0.2 that CPython uses.
//!
//! `wasmtime-wasi` keeps its state where it can be neither rolled back nor replayed. Here every
//! call is a function from arguments to an [`Answer`], which the journal can record.

mod abi;
mod call;
mod files;
mod handles;
mod mounts;
mod session;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use bytes::Bytes;
use parking_lot::Mutex;
use wasmtime::error::Context;
use wasmtime::{AsContextMut, Caller, Engine, Linker, Memory, Result, bail};

pub(super) use self::abi::{Answer, MAX_ARGS};
use self::abi::{Args, Placements};
pub(super) use self::call::Call;
pub(super) use self::files::Files;
pub(super) use self::mounts::Mounts;
use self::session::Progress;
pub(super) use self::session::Session;
use crate::Fault;

pub(super) const WASM_PAGE: usize = 64 << 10;
/// A refused allocation this large leaves room for Python to raise `MemoryError` and go on. After
/// a smaller one the heap is full, and only a rollback helps.
const RECOVERABLE_ALLOCATION: usize = 4 << 20;

pub(super) type SharedSession = Arc<Mutex<Session>>;

/// The data of an instance's store.
#[derive(Default)]
pub(super) struct Host {
    /// `None` while the instance waits in the pool.
    pub(super) session: Option<SharedSession>,
    pub(super) memory: Option<Memory>,
    /// How much of the memory the guest has been given. A memory cannot shrink, so one that is
    /// reused may be larger.
    pub(super) memory_size: usize,
    pub(super) memory_limit: usize,
    placements: Placements,
}

impl Host {
    pub(super) fn for_memory(memory: Memory, memory_size: usize) -> Self {
        Self { memory: Some(memory), memory_size, ..Self::default() }
    }

    /// Readies a request for the guest to place. Returns its size.
    pub(super) fn offer(&mut self, request: Bytes) -> u32 {
        self.placements.start_request(request)
    }

    fn session(&self) -> Result<&SharedSession> {
        self.session.as_ref().context("the instance has no sandbox")
    }

    fn out_of_memory<T>(&self) -> Result<T> {
        self.session()?.lock().fault = Some(Fault::OutOfMemory);
        bail!("out of memory")
    }
}

type RawCall = (u32, u32, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64);

pub(super) fn linker(engine: &Engine) -> Result<Linker<Host>> {
    let mut linker = Linker::new(engine);
    linker.func_wrap_async("pinfold", "call", |caller, raw: RawCall| {
        let args = [raw.2, raw.3, raw.4, raw.5, raw.6, raw.7, raw.8, raw.9, raw.10, raw.11];
        Box::new(call(caller, raw.0, raw.1, args))
    })?;
    linker.func_wrap("pinfold", "place", |mut caller: Caller<'_, Host>, address: u32| {
        let (memory, host) = split(&mut caller)?;
        if address == 0 { host.out_of_memory() } else { host.placements.place(address, memory) }
    })?;
    linker.func_wrap("pinfold", "grow", grow)?;
    Ok(linker)
}

/// Stands in for `memory.grow`, so it counts in pages. Returns the size before, or -1.
fn grow(mut caller: Caller<'_, Host>, pages: u32) -> Result<i32> {
    let (host, more) = (caller.data(), pages as usize * WASM_PAGE);
    let (before, size) = (host.memory_size, host.memory_size + more);
    if size > host.memory_limit {
        return if more >= RECOVERABLE_ALLOCATION { Ok(-1) } else { host.out_of_memory() };
    } else if resize(&mut caller, size).is_err() {
        return Ok(-1);
    }
    caller.data().session()?.lock().usage.memory = size as u64;
    Ok((before / WASM_PAGE).try_into()?)
}

pub(super) fn resize(mut store: impl AsContextMut<Data = Host>, size: usize) -> Result<()> {
    let mut store = store.as_context_mut();
    let memory = store.data().memory.context("the instance has no memory")?;
    let missing = size.saturating_sub(memory.data_size(&store)) / WASM_PAGE;
    memory.grow(&mut store, missing as u64)?;
    store.data_mut().memory_size = size;
    Ok(())
}

async fn call(
    mut caller: Caller<'_, Host>,
    number: u32,
    result_at: u32,
    args: [u64; MAX_ARGS],
) -> Result<u64> {
    let call = Call::from_number(number).context("it made an unknown call")?;
    let (memory, host) = split(&mut caller)?;
    let session = host.session()?;
    let recorded = session.lock().tape.replay(call)?;
    let answer = if let Some(answer) = recorded {
        answer
    } else {
        let progress = session.lock().serve(call, &mut Args::new(memory, args))?;
        let answer = wait(progress, session).await;
        session.lock().tape.record(call, &answer);
        answer
    };
    host.placements.deliver(answer, result_at as usize, memory)
}

async fn wait(progress: Progress, session: &SharedSession) -> Answer {
    match progress {
        Progress::Done(answer) => answer,
        Progress::Drain(answer) => {
            tokio::task::yield_now().await;
            answer
        }
        Progress::Sleep(time, answer) => {
            if !time.is_zero() {
                Box::pin(tokio::time::sleep(time)).await;
            }
            answer
        }
        // No waker is needed: the executor polls the guest again whenever it has sent a reply.
        Progress::Reply => {
            let reply = poll_fn(|_| session.lock().reply.take().map_or(Poll::Pending, Poll::Ready));
            Answer::record().list(reply.await, 1)
        }
    }
}

fn split<'a>(caller: &'a mut Caller<'_, Host>) -> Result<(&'a mut [u8], &'a mut Host)> {
    let memory = caller.data().memory.context("the instance has no memory")?;
    Ok(memory.data_and_store_mut(caller))
}
