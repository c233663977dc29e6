//! One instance of the guest, whose memory is a copy-on-write mapping of the image.

use std::fs::File;
use std::future::poll_fn;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use parking_lot::Mutex;
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};
use wasmtime::error::Context;
use wasmtime::{Memory, Result, Store, TypedFunc, UpdateDeadline};

use super::checkpoint::Checkpoint;
use super::guest::Guest;
use super::host::{self, Files, Host, Mounts, Session, SharedSession};
use super::{pagemap, traps};
use crate::Mount;
use crate::workspace::Folder;

/// How much of what a user wrote is kept in place for the next. The lowest pages are the ones that
/// every step needs.
const MAX_RESET_BYTES: usize = 1 << 20;

pub(super) struct Instance {
    store: Store<Host>,
    memory: Memory,
    serve: TypedFunc<u32, ()>,
    /// Where the heap starts that it shares with its parent.
    shared_from: Option<usize>,
}

impl Instance {
    pub(super) fn new(guest: &Guest) -> Result<Box<Self>> {
        let mut store = Store::new(guest.code.module().engine(), Host::default());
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

        let mut instance = Box::new(Self { store, memory, serve, shared_from: None });
        host::resize(&mut instance.store, guest.image.len())?;
        instance.map(0..guest.image.len(), Some(&guest.image_file))?;
        Ok(instance)
    }

    /// Replaces a part of the memory by a copy-on-write view of that part of a file, or by zeros.
    #[expect(unsafe_code, reason = "wasmtime can only start a memory from a module's own data")]
    fn map(&mut self, range: std::ops::Range<usize>, file: Option<&File>) -> Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        let offset = range.start as u64;
        let memory = &mut self.memory.data_mut(&mut self.store)[range];
        let (start, size) = (memory.as_mut_ptr().cast(), memory.len());
        let (protection, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED);
        // SAFETY: This replaces exactly the pages of a slice that we borrow exclusively, with
        // pages that are as readable and writable. Wasmtime never moves the memory, and unmaps
        // the whole range when the store is dropped.
        unsafe {
            match file {
                Some(file) => mmap(start, size, protection, flags, file, offset)?,
                None => mmap_anonymous(start, size, protection, flags | MapFlags::NORESERVE)?,
            }
        };
        Ok(())
    }

    pub(super) fn attach(&mut self, session: SharedSession, memory_limit: usize) {
        let host = self.store.data_mut();
        (host.session, host.memory_limit) = (Some(session), memory_limit);
    }

    /// Takes it from its sandbox, and frees the heap that it has grown or shared.
    pub(super) fn detach(&mut self, guest: &Guest) -> Result<()> {
        let end = guest.image.len();
        *self.store.data_mut() = Host::for_memory(self.memory, end);
        let shared_from = self.shared_from.take().unwrap_or(end);
        self.map(shared_from..end, Some(&guest.image_file))?;
        self.map(end..self.capacity(), None)
    }

    pub(super) async fn serve(&mut self, request: Bytes) -> Result<()> {
        let size = self.store.data_mut().offer(request);
        self.store.set_epoch_deadline(1);
        let mut serving = std::pin::pin!(self.serve.call_async(&mut self.store, size));
        poll_fn(|context| traps::catching(|| serving.as_mut().poll(context))).await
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

    /// The most memory that any of its users has had. A hostile guest can reach all of that.
    pub(super) fn capacity(&self) -> usize {
        self.memory.data_size(&self.store)
    }

    pub(super) fn memory(&self) -> &[u8] {
        &self.memory.data(&self.store)[..self.store.data().memory_size]
    }

    /// Takes an instance that holds the image to the state of the checkpoint.
    pub(super) fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let size = checkpoint.size.max(self.memory().len());
        host::resize(&mut self.store, size)?;
        if let Some(heap) = &checkpoint.shared {
            self.shared_from = Some(heap.range.start);
            self.map(heap.range.clone(), Some(&heap.file))?;
        }
        checkpoint.restore(self.memory.data_mut(&mut self.store));
        Ok(())
    }

    /// Makes a detached one as new. Its hot pages stay in place, so the next user has no faults.
    ///
    /// Nothing passes from one user to the next: the linked guest has no state but its memory.
    pub(super) fn reset(mut self: Box<Self>, guest: &Guest) -> Result<Box<Self>> {
        let (image, mut room) = (&guest.image, MAX_RESET_BYTES);
        for range in pagemap::written(self.memory()) {
            let Some(left) = room.checked_sub(range.len()) else {
                self.map(range.start..image.len(), Some(&guest.image_file))?;
                break;
            };
            room = left;
            self.memory.data_mut(&mut self.store)[range.clone()].copy_from_slice(&image[range]);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::super::runtime::Runtime;
    use super::*;
    use crate::Value;

    const SECRET: &str = "planted-secret-";

    fn holds_secret(instance: &Instance) -> bool {
        let all = instance.memory.data(&instance.store);
        regex::bytes::Regex::new(SECRET).unwrap().is_match(all)
    }

    #[tokio::test]
    async fn a_reset_leaves_nothing_of_the_last_user() {
        let guest = &Runtime::get().await.unwrap().pool.guest;
        // The first is overwritten in place, the second fills the image and the third outgrows it.
        for count in [2000, 70_000, 600_000] {
            let mut parent = Instance::new(guest).unwrap();
            parent.chore("warm", &[]).unwrap();
            let plant = vec!["set_variable".into(), "key".into(), SECRET.repeat(count).into()];
            parent.serve(Value::Tuple(plant).encode(usize::MAX).unwrap()).await.unwrap();

            let mut checkpoint = Checkpoint::default().updated(parent.memory(), &guest.image);
            checkpoint.share(&guest.image).unwrap();
            assert_eq!(checkpoint.shared.is_some(), count > 2000);
            let mut fork = Instance::new(guest).unwrap();
            fork.restore(&checkpoint).unwrap();
            assert!(fork.memory() == parent.memory());

            for mut instance in [parent, fork] {
                assert!(holds_secret(&instance));
                instance.detach(guest).unwrap();
                let instance = instance.reset(guest).unwrap();
                assert!(!holds_secret(&instance));
                assert!(instance.memory() == &guest.image[..]);
                assert!(instance.store.data().session.is_none());
            }
        }
    }
}
