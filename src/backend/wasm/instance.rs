//! One instance of the guest, whose memory is a copy-on-write mapping of the image.

use std::fs::File;
use std::future::poll_fn;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use parking_lot::Mutex;
use rustix::mm::{MapFlags, ProtFlags, mmap};
use wasmtime::error::Context;
use wasmtime::{Memory, Result, Store, TypedFunc, UpdateDeadline};

use super::checkpoint::Checkpoint;
use super::guest::Guest;
use super::host::{Files, Host, Mounts, Session, SharedSession};
use super::pagemap;
use super::traps::Traps;
use crate::Mount;
use crate::workspace::Folder;

pub(super) const WASM_PAGE: usize = 64 << 10;

/// With more written than this, a new instance is cheaper than a reset, and holds less memory.
const MAX_RESET_BYTES: usize = 2 << 20;

pub(super) struct Instance {
    store: Store<Host>,
    memory: Memory,
    serve: TypedFunc<u32, ()>,
    traps: Arc<Traps>,
}

impl Instance {
    pub(super) fn new(guest: &Guest) -> Result<Box<Self>> {
        let mut store = Store::new(guest.code.module().engine(), Host::default());
        store.data_mut().memory_limit = guest.image.len();
        store.limiter(|host| host);
        // Yielding is all it takes to enforce a deadline: the caller can then drop the future.
        store.epoch_deadline_callback(|_| {
            Ok(UpdateDeadline::YieldCustom(1, tokio::task::yield_now().boxed()))
        });

        let instance = guest
            .code
            .instantiate_async(&mut store)
            .now_or_never()
            .context("instantiating blocked")??;
        let memory =
            instance.get_memory(&mut store, "memory").context("the guest has no memory")?;
        let serve = instance.get_typed_func(&mut store, "serve")?;
        store.data_mut().memory = Some(memory);

        let mut instance = Box::new(Self { store, memory, serve, traps: Arc::clone(&guest.traps) });
        instance.grow_to(guest.image.len())?;
        instance.map(0..guest.image.len(), &guest.image_file)?;
        Ok(instance)
    }

    /// Puts a copy-on-write view of a file in place of a part of the memory.
    #[expect(unsafe_code, reason = "wasmtime can only start a memory from a module's own data")]
    fn map(&mut self, range: std::ops::Range<usize>, file: &File) -> Result<()> {
        let memory = &mut self.memory.data_mut(&mut self.store)[range];
        let (protection, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED);
        // SAFETY: This replaces exactly the pages of a slice that we borrow exclusively, with
        // pages that are as readable and writable. Wasmtime never moves the memory, and unmaps
        // the whole range when the store is dropped.
        unsafe { mmap(memory.as_mut_ptr().cast(), memory.len(), protection, flags, file, 0)? };
        Ok(())
    }

    pub(super) fn attach(&mut self, session: SharedSession, memory_limit: usize) {
        let host = self.store.data_mut();
        (host.session, host.memory_limit) = (Some(session), memory_limit);
    }

    pub(super) fn detach(&mut self) {
        *self.store.data_mut() = Host::for_memory(self.memory);
    }

    pub(super) async fn serve(&mut self, request: Bytes) -> Result<()> {
        let size = self.store.data_mut().offer(request);
        self.store.set_epoch_deadline(1);
        let mut serving = std::pin::pin!(self.serve.call_async(&mut self.store, size));
        poll_fn(|context| self.traps.catching(|| serving.as_mut().poll(context))).await
    }

    /// Has the guest do one of the chores in `wasm/guest/pinfold_guest.py`, outside any sandbox.
    pub(super) fn chore(&mut self, name: &'static str, mounts: &[Mount]) -> Result<Bytes> {
        let files = Files::new(Mounts::new(Arc::new(Folder::new(0)), mounts)?);
        let session = Arc::new(Mutex::new(Session::new(files)));
        self.attach(Arc::clone(&session), 1 << 30);
        let mut serving = std::pin::pin!(self.serve(name.into()));
        // A chore waits for nothing, so it is only pending when it has yielded.
        let served = loop {
            if let Some(served) = serving.as_mut().now_or_never() {
                break served;
            }
        };
        let mut session = session.lock();
        let printed: Vec<u8> =
            std::iter::from_fn(|| session.next_frame()).flat_map(|frame| frame.body).collect();
        served.with_context(|| String::from_utf8_lossy(&printed).into_owned())?;
        Ok(session.last_frame.take().context("the guest gave no answer")?.body)
    }

    /// Whether [`reset`](Self::reset) has a chance.
    pub(super) fn has_size_of(&self, image: &[u8]) -> bool {
        self.memory().len() == image.len()
    }

    pub(super) fn memory(&self) -> &[u8] {
        self.memory.data(&self.store)
    }

    /// Takes an instance that holds the image to the state of the checkpoint.
    pub(super) fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.grow_to(checkpoint.size)?;
        if let Some(heap) = &checkpoint.shared {
            self.map(heap.range.clone(), &heap.file)?;
        }
        checkpoint.restore(self.memory.data_mut(&mut self.store));
        Ok(())
    }

    /// Makes it as new, if that is cheap. The pages stay in place, so the next user has no faults.
    ///
    /// Nothing passes from one user to the next: the linked guest has no state but its memory.
    pub(super) fn reset(mut self: Box<Self>, image: &[u8]) -> Option<Box<Self>> {
        self.detach();
        let memory = Some(self.memory.data_mut(&mut self.store))
            .filter(|memory| memory.len() == image.len())?;
        let written = pagemap::written(memory);
        if written.iter().map(ExactSizeIterator::len).sum::<usize>() > MAX_RESET_BYTES {
            return None;
        }
        for range in written {
            memory[range.clone()].copy_from_slice(&image[range]);
        }
        Some(self)
    }

    fn grow_to(&mut self, size: usize) -> Result<()> {
        let missing = size.saturating_sub(self.memory().len()) / WASM_PAGE;
        self.memory
            .grow_async(&mut self.store, missing as u64)
            .now_or_never()
            .context("growing blocked")?
            .map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::super::runtime::Runtime;
    use super::*;
    use crate::Value;

    #[tokio::test]
    async fn a_reset_leaves_nothing_of_the_last_user() {
        let guest = &Runtime::get().await.unwrap().pool.guest;
        let secret = "planted-secret-".repeat(2000);
        let holds_secret =
            |instance: &Instance| instance.memory().windows(15).any(|w| w == b"planted-secret-");

        let mut instance = Instance::new(guest).unwrap();
        instance.chore("warm", &[]).unwrap();
        let plant = Value::Tuple(vec!["set_variable".into(), "key".into(), secret.into()]);
        instance.serve(plant.encode(usize::MAX).unwrap()).await.unwrap();
        assert!(holds_secret(&instance));

        let instance = instance.reset(&guest.image).expect("the page map should be readable");
        assert!(!holds_secret(&instance));
        assert!(instance.memory() == &guest.image[..]);
        assert!(instance.store.data().session.is_none());
    }
}
