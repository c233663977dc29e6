//! CPython compiled to WebAssembly, run by wasmtime on a fiber of the calling thread.

mod build;
mod checkpoint;
mod guest;
mod host;
mod instance;
mod journal;
mod link;
mod pagemap;
mod pool;
mod runtime;

use std::future::poll_fn;
use std::path::Path;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use wasmtime::Trap;

use self::host::{Files, Mounts, Session, SharedSession};
use self::instance::Instance;
use self::journal::{Entry, Journal, Tape};
use self::runtime::Runtime;
use crate::workspace::Folder;
use crate::{
    Config, Fault, Frame, FrameKind, Mount, PackageTarget, RemotePythonExecutor, SandboxError,
    State, Workspace, config, packages,
};

/// With the image, this stays clear of the end of the guest's 32-bit address space, where an
/// overflow of its stack must land in order to trap.
const MAX_MEMORY_MB: u32 = 3968;

pub(super) struct WasmExecutor {
    runtime: &'static Runtime,
    folder: Arc<Folder>,
    session: SharedSession,
    memory_limit: usize,
    package_sets: u32,
    journal: Journal,
    replay_failed: bool,
    phase: Phase,
}

enum Phase {
    Idle(Box<Instance>),
    Running(BoxFuture<'static, (Box<Instance>, wasmtime::Result<()>)>),
    /// The request was cut short, and its instance is gone.
    Faulted(Fault),
    /// There is no instance. The next request rebuilds one from the journal.
    RolledBack,
}

impl WasmExecutor {
    pub(super) async fn start(config: &Config) -> Result<Self, SandboxError> {
        let lacking = [
            (config.network, "has no network"),
            (config.allow_subprocess, "has no processes"),
            (config.memory_mb > MAX_MEMORY_MB, "is 32-bit, so `memory_mb` can be 3968 at most"),
        ];
        if let Some((_, lack)) = lacking.iter().find(|(wanted, _)| *wanted) {
            return Err(SandboxError::unavailable(
                format!("the wasm backend {lack}"),
                "use the local or docker backend",
            ));
        }
        let folder = Arc::new(Folder::new(config.workspace_mb));
        let files = Files::new(Mounts::new(Arc::clone(&folder), &config.mounts)?);
        // Before the guest is built, which `auto` does not need if they turn out to be native.
        packages::install(PackageTarget::Wasm, &config.packages, None).await?;
        let runtime = Runtime::get().await?;
        let mut executor = Self {
            runtime,
            folder,
            session: Arc::new(Mutex::new(Session::new(files))),
            memory_limit: runtime.pool.guest.image.len() + config::bytes(config.memory_mb),
            package_sets: 0,
            journal: Journal::default(),
            replay_failed: false,
            phase: Phase::RolledBack,
        };
        executor.phase = Phase::Idle(executor.new_instance()?);
        Ok(executor)
    }

    fn new_instance(&self) -> Result<Box<Instance>, SandboxError> {
        let mut instance = self.runtime.pool.take().map_err(broken)?;
        instance.attach(Arc::clone(&self.session), self.memory_limit);
        Ok(instance)
    }

    async fn start_request(&mut self, request: Bytes) -> Result<(), Fault> {
        let mut instance = match std::mem::replace(&mut self.phase, Phase::RolledBack) {
            Phase::Idle(instance) => instance,
            _ => self.rebuild().await?,
        };
        let image = &self.runtime.pool.guest.image;
        let heap = instance.memory().len() - image.len();
        // Now and not after the last request, so that a sandbox with no more steps never pays.
        if self.journal.commit(heap) {
            let checkpoint = std::mem::take(&mut self.journal.checkpoint);
            self.journal.restart_from(checkpoint.updated(instance.memory(), image));
        }
        self.journal.latest =
            Some(Entry { request: request.clone(), tape: Tape::Off, busy: Duration::ZERO });

        let mut session = self.session.lock();
        session.files.commit();
        session.tape = Tape::recording(heap);
        let ticking = self.runtime.ticking();
        self.phase = Phase::Running(Box::pin(async move {
            let _ticking = ticking;
            let served = instance.serve(request).await;
            (instance, served)
        }));
        Ok(())
    }

    /// A new instance, in the state that the checkpoint and the journal describe.
    async fn rebuild(&mut self) -> Result<Box<Instance>, Fault> {
        let _ticking = self.runtime.ticking();
        let limit = self.journal.replay_limit();
        let instance = self.new_instance();
        let (journal, session) = (&self.journal, &self.session);
        let replay = async {
            let mut instance = instance?;
            instance.restore(&journal.checkpoint)?;
            for entry in &journal.entries {
                session.lock().tape = entry.tape.clone().rewound();
                instance.serve(entry.request.clone()).await?;
            }
            wasmtime::Result::<_>::Ok(instance)
        };
        let problem = match tokio::time::timeout(limit, replay).await {
            Ok(Ok(instance)) => return Ok(instance),
            Ok(Err(error)) => error.to_string(),
            Err(elapsed) => elapsed.to_string(),
        };
        (self.journal, self.replay_failed) = (Journal::default(), true);
        Err(Fault::Crashed(format!("its earlier state could not be restored ({problem})")))
    }

    fn poll_frame(&mut self, context: &mut Context<'_>) -> Poll<Result<Frame, Fault>> {
        if let Some(frame) = self.session.lock().next_frame() {
            return Poll::Ready(Ok(frame));
        }
        if let (Phase::Running(serving), Some(entry)) = (&mut self.phase, &mut self.journal.latest)
        {
            let resumed = Instant::now();
            let progress = serving.poll_unpin(context);
            entry.busy += resumed.elapsed();
            if let Poll::Ready((instance, served)) = progress {
                let mut session = self.session.lock();
                entry.tape = std::mem::take(&mut session.tape);
                self.phase = match served {
                    Ok(()) => Phase::Idle(instance),
                    Err(error) => {
                        Phase::Faulted(session.fault.take().unwrap_or_else(|| fault(&error)))
                    }
                };
            }
        }
        let mut session = self.session.lock();
        match (session.next_frame(), &self.phase) {
            (Some(frame), _) => Poll::Ready(Ok(frame)),
            (None, Phase::Running(_)) => Poll::Pending,
            (None, Phase::Faulted(fault)) => Poll::Ready(Err(fault.clone())),
            (None, _) => Poll::Ready(
                session.last_frame.take().ok_or_else(|| Fault::Crashed("it gave no answer".into())),
            ),
        }
    }

    fn release(&mut self) -> std::io::Result<()> {
        if let Phase::Idle(instance) = std::mem::replace(&mut self.phase, Phase::RolledBack) {
            self.runtime.pool.give_back(instance);
        }
        self.folder.remove()
    }
}

#[async_trait]
impl RemotePythonExecutor for WasmExecutor {
    fn name(&self) -> &'static str {
        "wasm"
    }

    fn workspace(&self) -> Arc<dyn Workspace> {
        self.folder.clone()
    }

    fn package_target(&self) -> Option<PackageTarget> {
        Some(PackageTarget::Wasm)
    }

    async fn share_packages(&mut self, folder: &Path) -> Result<String, SandboxError> {
        self.package_sets += 1;
        let target = format!("/packages/{}", self.package_sets);
        self.session.lock().files.mounts.add(&Mount::read_only(folder).at(&target))?;
        Ok(target)
    }

    async fn send(&mut self, frame: Frame) -> Result<(), Fault> {
        if frame.kind == FrameKind::Request {
            return self.start_request(frame.body).await;
        }
        self.session.lock().reply = Some(frame.body);
        Ok(())
    }

    async fn receive(&mut self) -> Result<Frame, Fault> {
        poll_fn(|context| self.poll_frame(context)).await
    }

    fn interrupt(&mut self) {
        // Dropping the future unwinds the guest's fiber, whatever it was doing.
        if let Phase::Running(_) = self.phase {
            self.phase = Phase::Faulted(Fault::Interrupted);
        }
    }

    async fn recover(&mut self) -> Result<State, SandboxError> {
        self.phase = Phase::RolledBack;
        self.journal.latest = None;
        let mut session = self.session.lock();
        session.clear();
        if std::mem::take(&mut self.replay_failed) {
            session.files.close_all();
            return Ok(State::Lost);
        }
        session.files.roll_back();
        Ok(State::RolledBack)
    }

    fn can_roll_back(&self) -> bool {
        true
    }

    async fn cleanup(&mut self) -> Result<(), SandboxError> {
        Ok(self.release()?)
    }
}

impl Drop for WasmExecutor {
    fn drop(&mut self) {
        self.release().ok();
    }
}

/// Otherwise every sandbox would compile them again at each import. None of their code runs.
pub(super) fn compile_packages(folder: &Path) -> Result<(), SandboxError> {
    let mut instance = Instance::new(&Runtime::get_blocking()?.pool.guest).map_err(broken)?;
    // Without bytecode they still work.
    instance.chore("compile", &[Mount::writable(folder).at("/packages")]).ok();
    Ok(())
}

fn fault(error: &wasmtime::Error) -> Fault {
    match error.downcast_ref() {
        // The stack in linear memory starts at its bottom, so an overflow wraps out of bounds.
        Some(Trap::StackOverflow | Trap::MemoryOutOfBounds) => Fault::StackOverflow,
        Some(Trap::UnreachableCodeReached) => Fault::Crashed("it aborted, as it does when code waits for a queue, a lock or an event that no other thread exists to release".into()),
        _ => Fault::Crashed(error.root_cause().to_string()),
    }
}

#[expect(clippy::needless_pass_by_value, reason = "it is passed to `map_err`")]
fn broken(error: wasmtime::Error) -> SandboxError {
    let advice = "check that the process may map 4 GiB of address space for each sandbox";
    SandboxError::unavailable(format!("could not start a Wasm instance: {error:#}"), advice)
}
