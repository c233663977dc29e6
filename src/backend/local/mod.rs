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
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::{Instant, timeout_at};

use self::channel::Message;
use self::interpreter::Interpreter;
use self::landlock::{Grants, Support};
use self::process::Process;
use self::server::{Nursery, Spec};
use self::watch::Limits;
use crate::executor::GRACE;
use crate::workspace::{Area, Folder};
use crate::{
    Config, Fault, Frame, FrameKind, PackageTarget, RemotePythonExecutor, SandboxError, State,
    Workspace, config, packages, setup,
};

/// A signal that comes before the request has started is ignored, so it is repeated.
const INTERRUPT_INTERVAL: Duration = Duration::from_millis(200);
/// A display or an error report can be larger than a small `max_value_mb`.
const MIN_FRAME_LIMIT: usize = 17 << 20;

pub(super) struct LocalExecutor {
    /// `None` after a fault that it cannot go on from.
    process: Option<Process>,
    phase: Phase,
    nursery: Arc<Nursery>,
    folder: Arc<Folder>,
    limits: Limits,
}

#[derive(Clone, Copy)]
enum Phase {
    Idle,
    Running,
    Interrupted { first: Instant, last: Instant },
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
            frame: config::bytes(config.max_value_mb.max(config.max_output_mb))
                .max(MIN_FRAME_LIMIT),
            subprocesses: config.allow_subprocess,
        };
        let process = Some(Process::start(&nursery, &folder, limits).await?);
        Ok(Self { process, phase: Phase::Idle, nursery, folder, limits })
    }

    async fn next_frame(&mut self) -> Result<Frame, Fault> {
        let process = self.process.as_mut().ok_or(Fault::Interrupted)?;
        loop {
            let message = match &mut self.phase {
                Phase::Interrupted { last, .. } => {
                    let Ok(message) =
                        timeout_at(*last + INTERRUPT_INTERVAL, process.channel.receive()).await
                    else {
                        process.interrupt();
                        *last = Instant::now();
                        continue;
                    };
                    message
                }
                _ => process.channel.receive().await,
            };
            let Some(Message { kind, call, body }) = message.map_err(crashed)? else {
                return Err(process.cause_of_death().await);
            };
            if kind != metadata::KIND {
                let kind = FrameKind::from_kernel(kind)
                    .ok_or_else(|| crashed("it sent an unknown frame"))?;
                return Ok(Frame { kind, call, body });
            }
            let own =
                [Area::Work, Area::Temp].into_iter().filter_map(|area| self.folder.path(area).ok());
            let folders: Vec<_> =
                own.chain(self.nursery.spec.grants.writable.iter().cloned()).collect();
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
        self.folder.clone()
    }

    fn package_target(&self) -> Option<PackageTarget> {
        Some(self.nursery.spec.interpreter.package_target())
    }

    async fn share_packages(&mut self, folder: &Path) -> Result<String, SandboxError> {
        let mut shared = folder.to_owned();
        if self.nursery.spec.packages.as_ref().is_none_or(|(preloaded, _)| preloaded != folder) {
            // The process can be granted nothing new, so they go where it could read from the start.
            shared = tempfile::tempdir_in(package_folder(&self.folder)?)?.keep();
            let (from, to) = (folder.to_owned(), shared.clone());
            setup::blocking(move || Ok(link_tree(&from, &to)?)).await?;
        }
        Ok(shared.to_string_lossy().into_owned())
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
        if let (Some(process), Phase::Running) = (&self.process, self.phase) {
            process.interrupt();
            let now = Instant::now();
            self.phase = Phase::Interrupted { first: now, last: now };
        }
    }

    async fn recover(&mut self) -> Result<State, SandboxError> {
        // A request that nobody waited for may well have ended by now.
        if let Phase::Interrupted { first, .. } = self.phase {
            let patience = (first + GRACE).max(Instant::now() + Duration::from_millis(10));
            let is_midway = |frame: Frame| !frame.kind.ends_request() && Instant::now() < patience;
            timeout_at(patience, async { while self.receive().await.is_ok_and(is_midway) {} })
                .await
                .ok();
        }
        if let (Phase::Idle, Some(_)) = (self.phase, &self.process) {
            return Ok(State::Kept);
        }
        self.stop_process().await;
        self.process = Some(Process::start(&self.nursery, &self.folder, self.limits).await?);
        self.phase = Phase::Idle;
        Ok(State::Lost)
    }

    async fn cleanup(&mut self) -> Result<(), SandboxError> {
        self.stop_process().await;
        Ok(self.folder.remove()?)
    }
}

impl Drop for LocalExecutor {
    fn drop(&mut self) {
        self.process = None;
        self.folder.remove().ok();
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

#[expect(clippy::needless_pass_by_value, reason = "it is passed to `map_err`")]
fn crashed(how: impl ToString) -> Fault {
    Fault::Crashed(how.to_string())
}
