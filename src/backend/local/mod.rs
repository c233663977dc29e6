//! The machine's own CPython in a child process, confined by Landlock and seccomp.

mod channel;
mod interpreter;
mod landlock;
mod metadata;
mod process;
mod procfs;
mod seccomp;
mod server;
mod watch;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use parking_lot::Mutex;

use self::interpreter::Interpreter;
use self::landlock::{Grants, Support};
use self::process::Process;
use self::server::{Nursery, Spec};
use self::watch::{Limits, Watch};
use super::framing::{self, Message, crashed};
use super::signalled::Phase;
use crate::workspace::{Area, Folder};
use crate::{
    Config, Executor, Fault, Frame, FrameKind, Meter, PackageTarget, RemotePythonExecutor,
    SandboxError, Siblings, State, Usage, Workspace, config, packages, setup,
};

pub(super) struct LocalExecutor {
    /// `None` after a fault that it cannot go on from.
    process: Option<Process>,
    phase: Phase,
    home: Home,
    /// Whether it is the one to remove the folder.
    owns_folder: bool,
    /// That of whichever process is running.
    watch: Arc<Mutex<Weak<Watch>>>,
}

/// All that is needed to start a kernel in a sandbox.
#[derive(Clone)]
struct Home {
    nursery: Arc<Nursery>,
    folder: Arc<Folder>,
    limits: Limits,
}

impl LocalExecutor {
    pub(super) async fn start(config: &Config) -> Result<Self, SandboxError> {
        let support = Support::detect();
        if support.is_none() && !config.allow_unconfined {
            return Err(SandboxError::unavailable(
                "this system cannot confine the local backend, because it has no Landlock",
                "use Linux 5.13 or newer with Landlock on, or another backend; `allow_unconfined` runs the code with all your rights",
            ));
        }
        let mounts = config.mounts.iter().map(|mount| Ok((mount.resolve()?, mount.writable)));
        let mounts = mounts.collect::<Result<Vec<_>, SandboxError>>()?;
        let interpreter = Interpreter::find(config.local.python.clone()).await?;
        let packages =
            packages::install(interpreter.package_target(), &config.packages, None).await?;

        let mut grants = Grants {
            network: config.network,
            subprocesses: config.allow_subprocess,
            ..Grants::default()
        };
        grants.readable.extend(interpreter.files.iter().chain([&interpreter.executable]).cloned());
        grants.readable.extend(packages.iter().map(|set| set.folder.clone()));
        for ((source, target), writable) in &mounts {
            let in_writable =
                mounts.iter().any(|((outer, _), open)| *open && source.starts_with(outer));
            if target.is_absolute() && target.canonicalize().ok().as_ref() != Some(source) {
                let problem =
                    format!("the local backend cannot show a folder at `{}`", target.display());
                return Err(SandboxError::unavailable(
                    problem,
                    "give no target, or one relative to the workspace",
                ));
            } else if in_writable && !writable {
                let problem = format!(
                    "the local backend cannot protect `{}` inside a writable mount",
                    source.display()
                );
                return Err(SandboxError::unavailable(
                    problem,
                    "mount folders that do not overlap",
                ));
            }
            if *writable { &mut grants.writable } else { &mut grants.readable }
                .push(source.clone());
        }

        let packages = packages.map(|set| (set.folder.clone(), set.requested.clone()));
        let nursery = Nursery::get(Spec { interpreter, packages, grants, support })?;
        let folder = Arc::new(Folder::watched(config.workspace_mb, nursery.folder.clone()));
        for ((source, target), _) in mounts.iter().filter(|((_, target), _)| target.is_relative()) {
            let workspace = folder.open(Area::Work)?;
            workspace.create_dir_all(target.parent().unwrap_or(Path::new("")))?;
            workspace.symlink_contents(source, target)?;
        }
        let limits = Limits {
            memory: config::bytes(config.memory_mb) as u64,
            disk: config::bytes(config.workspace_mb) as u64,
            frame: framing::max_body(config),
            subprocesses: config.allow_subprocess,
        };
        Self::start_in(Home { nursery, folder, limits }, true).await
    }

    async fn start_in(home: Home, owns_folder: bool) -> Result<Self, SandboxError> {
        let mut executor =
            Self { process: None, phase: Phase::Idle, home, owns_folder, watch: Arc::default() };
        executor.prepare().await?;
        Ok(executor)
    }

    fn remove_folder(&self) -> io::Result<()> {
        if self.owns_folder { self.home.folder.remove() } else { Ok(()) }
    }

    async fn next_frame(&mut self) -> Result<Frame, Fault> {
        let process = self.process.as_mut().ok_or(Fault::Interrupted)?;
        loop {
            let Some(message) = self.phase.until_reminder(process.channel.receive()).await else {
                process.interrupt();
                continue;
            };
            let Message { call, body, .. } = match message.map_err(crashed)? {
                Some(message) if message.kind == metadata::KIND => message,
                Some(message) => return message.into_frame(),
                None => return Err(process.cause_of_death().await),
            };
            let own = [Area::Work, Area::Temp]
                .into_iter()
                .filter_map(|area| self.home.folder.path(area).ok());
            let folders: Vec<_> =
                own.chain(self.home.nursery.spec.grants.writable.iter().cloned()).collect();
            process
                .channel
                .send(FrameKind::Reply, call, metadata::serve(&body, &folders))
                .map_err(crashed)?;
            tokio::task::yield_now().await;
        }
    }

    async fn stop_process(&mut self) {
        if let Some(process) = self.process.take() {
            process.stop().await;
        }
    }
}

#[async_trait]
impl RemotePythonExecutor for LocalExecutor {
    fn name(&self) -> &'static str {
        "local"
    }

    fn workspace(&self) -> Arc<dyn Workspace> {
        self.home.folder.view(Area::Work)
    }

    fn temp_folder(&self) -> Option<Arc<dyn Workspace>> {
        Some(self.home.folder.view(Area::Temp))
    }

    fn meter(&self) -> Option<Arc<dyn Meter>> {
        Some(self.watch.clone())
    }

    fn siblings(&self) -> Option<Arc<dyn Siblings>> {
        Some(Arc::new(self.home.clone()))
    }

    fn package_target(&self) -> Option<PackageTarget> {
        Some(self.home.nursery.spec.interpreter.package_target())
    }

    async fn share_packages(&mut self, folder: &Path) -> Result<String, SandboxError> {
        let mut shared = folder.to_owned();
        if self.home.nursery.spec.packages.as_ref().is_none_or(|(preloaded, _)| preloaded != folder)
        {
            // The process can be granted nothing new, so they go where it could read from the start.
            shared = tempfile::tempdir_in(package_folder(&self.home.folder)?)?.keep();
            let (from, to) = (folder.to_owned(), shared.clone());
            setup::blocking(move || Ok(link_tree(&from, &to)?)).await?;
        }
        Ok(shared.to_string_lossy().into_owned())
    }

    async fn lend_memory(&mut self, bytes: usize) {
        self.process.iter().for_each(|process| process.watch.lend_memory(bytes as u64));
    }

    async fn send(&mut self, Frame { kind, call, body }: Frame) -> Result<(), Fault> {
        let process = self.process.as_mut().ok_or(Fault::Interrupted)?;
        if kind == FrameKind::Request {
            self.phase = Phase::Running;
            process.watch.begin_request();
        }
        process.channel.send(kind, call, body).map_err(crashed)
    }

    async fn receive(&mut self) -> Result<Frame, Fault> {
        let frame = self.next_frame().await.inspect_err(|_| self.process = None)?;
        if frame.kind.ends_request() {
            self.phase = Phase::Idle;
            if let Some(fault) =
                self.process.as_ref().and_then(|process| process.watch.end_request())
            {
                if fault != Fault::WorkspaceFull {
                    self.process = None;
                }
                return Err(fault);
            }
        }
        Ok(frame)
    }

    fn interrupt(&mut self) {
        if let (true, Some(process)) = (self.phase.interrupt(), &self.process) {
            process.interrupt();
        }
    }

    async fn recover(&mut self) -> Result<State, SandboxError> {
        self.phase.drain(self).await;
        if self.phase == Phase::Idle && self.process.is_some() {
            return Ok(State::Kept);
        }
        self.phase = Phase::Idle;
        self.stop_process().await;
        Ok(State::Lost)
    }

    async fn discard_kernel(&mut self) -> Result<(), SandboxError> {
        self.stop_process().await;
        Ok(())
    }

    async fn prepare(&mut self) -> Result<(), SandboxError> {
        if self.process.is_none() {
            let Home { nursery, folder, limits } = &self.home;
            let process = self.process.insert(Process::start(nursery, folder, *limits).await?);
            *self.watch.lock() = Arc::downgrade(&process.watch);
        }
        Ok(())
    }

    fn is_alive(&self) -> bool {
        self.process.as_ref().is_some_and(Process::is_alive)
    }

    async fn cleanup(&mut self) -> Result<(), SandboxError> {
        self.stop_process().await;
        Ok(self.remove_folder()?)
    }
}

#[async_trait]
impl Siblings for Home {
    async fn start(&self) -> Result<Executor, SandboxError> {
        Ok(Box::new(LocalExecutor::start_in(self.clone(), false).await?))
    }
}

#[async_trait]
impl Meter for Mutex<Weak<Watch>> {
    async fn read(&self) -> io::Result<Usage> {
        Ok(self.lock().upgrade().map(|watch| watch.usage()).unwrap_or_default())
    }
}

impl Drop for LocalExecutor {
    fn drop(&mut self) {
        self.process = None;
        self.remove_folder().ok();
    }
}

/// Where the packages of a live sandbox go. It can read this folder, and not write to it.
fn package_folder(folder: &Folder) -> io::Result<PathBuf> {
    let path = folder.path(Area::Work)?.with_file_name("packages");
    fs_err::create_dir_all(&path).map(|()| path)
}

fn link_tree(from: &Path, to: &Path) -> io::Result<()> {
    for entry in fs_err::read_dir(from)? {
        let entry = entry?;
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if entry.file_type()?.is_dir() {
            fs_err::create_dir(&to)?;
            link_tree(&from, &to)?;
        } else if std::fs::hard_link(&from, &to).is_err() {
            // Across file systems. Bytecode is valid only while its source keeps its time.
            fs_err::copy(&from, &to)?;
            std::fs::File::open(&to)?.set_modified(entry.metadata()?.modified()?)?;
        }
    }
    Ok(())
}
