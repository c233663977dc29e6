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
mod traps;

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
use crate::workspace::{Area, Folder};
use crate::{
    Config, Executor, Fault, Frame, FrameKind, Meter, Mount, PackageTarget, RemotePythonExecutor,
    SandboxError, Siblings, State, Usage, Workspace, config, packages,
};

/// With the image, this stays clear of the end of the guest's 32-bit address space, where an
/// overflow of its stack must land in order to trap.
const MAX_MEMORY_MB: u32 = 3968;

pub(super) struct WasmExecutor {
    home: Home,
    /// Whether it is the one to remove the folder.
    owns_folder: bool,
    session: SharedSession,
    package_sets: u32,
    journal: Journal,
    replay_failed: bool,
    phase: Phase,
}

/// All that is needed to start a kernel in a sandbox.
#[derive(Clone)]
struct Home {
    runtime: &'static Runtime,
    folder: Arc<Folder>,
    mounts: Vec<Mount>,
    memory_limit: usize,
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
        let memory_limit = runtime.pool.guest.image.len() + config::bytes(config.memory_mb);
        let home = Home { runtime, folder, mounts: config.mounts.clone(), memory_limit };
        let mut executor = Self::new(home, files, true);
        executor.phase = Phase::Idle(executor.new_instance()?);
        Ok(executor)
    }

    /// It gets its instance with its first request.
    fn new(home: Home, files: Files, owns_folder: bool) -> Self {
        Self {
            home,
            owns_folder,
            session: Arc::new(Mutex::new(Session::new(files))),
            package_sets: 0,
            journal: Journal::default(),
            replay_failed: false,
            phase: Phase::RolledBack,
        }
    }

    fn new_instance(&self) -> Result<Box<Instance>, SandboxError> {
        let mut instance = self.home.runtime.pool.take(self.home.memory_limit).map_err(broken)?;
        instance.attach(Arc::clone(&self.session), self.home.memory_limit);
        Ok(instance)
    }

    async fn take_instance(&mut self) -> Result<Box<Instance>, Fault> {
        match std::mem::replace(&mut self.phase, Phase::RolledBack) {
            Phase::Idle(instance) => Ok(instance),
            _ => self.rebuild().await,
        }
    }

    fn image(&self) -> &'static [u8] {
        &self.home.runtime.pool.guest.image
    }

    async fn start_request(&mut self, request: Bytes) -> Result<(), Fault> {
        let mut instance = self.take_instance().await?;
        let heap = instance.memory().len() - self.image().len();
        // Now and not after the last request, so that a sandbox with no more steps never pays.
        if self.journal.commit(heap) {
            self.journal.restart_from(instance.memory(), self.image());
        }
        self.journal.latest =
            Some(Entry { request: request.clone(), tape: Tape::Off, busy: Duration::ZERO });

        let mut session = self.session.lock();
        session.files.commit();
        session.usage.memory = instance.memory().len() as u64;
        session.tape = Tape::recording(heap);
        let ticking = self.home.runtime.ticking();
        self.phase = Phase::Running(Box::pin(async move {
            let _ticking = ticking;
            let served = instance.serve(request).await;
            (instance, served)
        }));
        Ok(())
    }

    /// A new instance, in the state that the checkpoint and the journal describe.
    async fn rebuild(&mut self) -> Result<Box<Instance>, Fault> {
        let _ticking = self.home.runtime.ticking();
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
            let (busy, mut session) = (resumed.elapsed(), self.session.lock());
            entry.busy += busy;
            session.usage.cpu += busy;
            if let Poll::Ready((instance, served)) = progress {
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
            self.home.runtime.pool.give_back(instance);
        }
        if self.owns_folder { self.home.folder.remove() } else { Ok(()) }
    }
}

#[async_trait]
impl RemotePythonExecutor for WasmExecutor {
    fn name(&self) -> &'static str {
        "wasm"
    }

    fn workspace(&self) -> Arc<dyn Workspace> {
        self.home.folder.view(Area::Work)
    }

    fn temp_folder(&self) -> Option<Arc<dyn Workspace>> {
        Some(self.home.folder.view(Area::Temp))
    }

    fn meter(&self) -> Option<Arc<dyn Meter>> {
        Some(Arc::new(SessionMeter(Arc::clone(&self.session))))
    }

    fn siblings(&self) -> Option<Arc<dyn Siblings>> {
        Some(Arc::new(self.home.clone()))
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

    async fn discard_kernel(&mut self) -> Result<(), SandboxError> {
        (self.phase, self.journal) = (Phase::RolledBack, Journal::default());
        self.session.lock().files.close_all();
        Ok(())
    }

    fn can_roll_back(&self) -> bool {
        true
    }

    async fn fork(&mut self, _skip: bool) -> Result<Option<Executor>, SandboxError> {
        let instance = self.take_instance().await;
        let instance = instance.map_err(|_| broken(wasmtime::format_err!("the replay failed")))?;
        // Forks of an unchanged sandbox all start from one checkpoint.
        if self.journal.latest.is_some() || !self.journal.entries.is_empty() {
            self.journal.restart_from(instance.memory(), self.image());
        }
        self.phase = Phase::Idle(instance);
        self.journal.checkpoint.share(self.image())?;

        let home = Home { folder: Arc::new(self.home.folder.duplicate()?), ..self.home.clone() };
        let files = self.session.lock().files.fork(Arc::clone(&home.folder))?;
        let mut twin = Self::new(home, files, true);
        twin.package_sets = self.package_sets;
        twin.journal.checkpoint = self.journal.checkpoint.clone();
        Ok(Some(Box::new(twin)))
    }

    async fn cleanup(&mut self) -> Result<(), SandboxError> {
        Ok(self.release()?)
    }
}

#[async_trait]
impl Siblings for Home {
    async fn start(&self) -> Result<Executor, SandboxError> {
        let files = Files::new(Mounts::new(Arc::clone(&self.folder), &self.mounts)?);
        Ok(Box::new(WasmExecutor::new(self.clone(), files, false)))
    }
}

struct SessionMeter(SharedSession);

#[async_trait]
impl Meter for SessionMeter {
    async fn read(&self) -> std::io::Result<Usage> {
        Ok(self.0.lock().usage)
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
