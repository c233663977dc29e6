//! A container that runs the Jupyter Kernel Gateway, with the kernel inside IPython.

mod container;
mod engine;
mod files;
mod gateway;
mod image;
mod relay;

use std::collections::VecDeque;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::{Arc, Once};
use std::time::Duration;

use async_trait::async_trait;
use bollard::Docker;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::json;
use tokio::sync::mpsc;

use self::container::Container;
use self::files::Files;
use self::gateway::Kernel;
use self::relay::Relay;
use super::framing::{self, Message, crashed};
use super::signalled::Phase;
use crate::{
    Config, Fault, Frame, FrameKind, PackageTarget, RemotePythonExecutor, SandboxError, State,
    Value, Workspace, config, packages, setup,
};

/// Generous, since many may be starting at once on a small machine.
const START_TIMEOUT: Duration = Duration::from_mins(2);
const KILL_TIMEOUT: Duration = Duration::from_millis(700);

pub(super) struct DockerExecutor {
    docker: Docker,
    config: Config,
    image: String,
    target: PackageTarget,
    /// The folder of packages that is in the image, and those that were sent later.
    built_in: Option<PathBuf>,
    sent: Vec<PathBuf>,
    files: Arc<Files>,
    machine: Option<Machine>,
    /// `None` after a fault. The next request starts another, so that the fault is reported at once.
    session: Option<Session>,
    phase: Phase,
    ready: VecDeque<Result<Frame, Fault>>,
}

/// A running container.
struct Machine {
    container: Container,
    relay: Arc<Relay>,
    printed: mpsc::Receiver<Frame>,
}

/// A running kernel.
struct Session {
    kernel: Kernel,
    pid: i64,
    death: BoxFuture<'static, Fault>,
}

impl DockerExecutor {
    pub(super) async fn start(config: &Config) -> Result<Self, SandboxError> {
        static SWEEP: Once = Once::new();
        let docker = engine::connect().await?;
        SWEEP.call_once(|| drop(tokio::spawn(container::sweep(docker.clone()))));

        let runtime = image::runtime(&docker, &config.docker).await?;
        let packages = packages::install(runtime.target.clone(), &config.packages, None).await?;
        let built_in = packages.filter(|_| config.docker.image.is_none());
        let image = match &built_in {
            Some(packages) => image::with_packages(&docker, &runtime, packages).await?,
            None => runtime.tag,
        };
        let machine = Machine::start(&docker, &image, config).await?;
        let files = Files {
            relay: Arc::clone(&machine.relay).into(),
            limit: config::bytes(config.workspace_mb),
        };
        let mut executor = Self {
            docker,
            config: config.clone(),
            image,
            target: runtime.target,
            built_in: built_in.map(|packages| packages.folder.clone()),
            sent: Vec::new(),
            files: Arc::new(files),
            machine: Some(machine),
            session: None,
            phase: Phase::Idle,
            ready: VecDeque::new(),
        };
        match executor.revive().await {
            Ok(()) => Ok(executor),
            Err(error) => executor.cleanup().await.and(Err(error)),
        }
    }

    /// Starts whatever is not running: the container, with its packages, and the kernel.
    async fn revive(&mut self) -> Result<(), SandboxError> {
        if self.session.is_some() {
            return Ok(());
        }
        if !self.machine.as_ref().is_some_and(|machine| machine.relay.is_connected()) {
            self.cleanup().await?;
            let mut machine = Machine::start(&self.docker, &self.image, &self.config).await?;
            *self.files.relay.lock() = Arc::clone(&machine.relay);
            for (number, folder) in self.sent.iter().enumerate() {
                machine.add_packages(&self.files, number, folder).await?;
            }
            self.machine = Some(machine);
        }
        let Some(Machine { relay, printed, .. }) = &mut self.machine else {
            return Err(SandboxError::Closed);
        };
        let started = tokio::select! {
            started = tokio::time::timeout(START_TIMEOUT, Session::start(relay, &self.config)) => started.unwrap_or_else(|late| Err(late.into())),
            // The last kernel's output is of no use any more.
            () = async { while printed.recv().await.is_some() {} } => Err(relay::gone()),
        };
        self.session = Some(started.map_err(|error| {
            let problem = format!("the kernel did not start: {error}. {}", relay.diagnostics());
            SandboxError::unavailable(
                problem.trim_end_matches([' ', '.']),
                "check the `docker` settings and the base image",
            )
        })?);
        Ok(())
    }

    fn signal(&self) {
        if let (Some(session), Some(machine)) = (&self.session, &self.machine) {
            session.kernel.interrupt(&machine.relay);
        }
    }

    async fn stop_kernel(&mut self) {
        let (Some(session), Some(machine)) = (self.session.take(), &mut self.machine) else {
            return;
        };
        let killed = machine.relay.call("kill", &[json!(session.pid)], &[], 0);
        session.kernel.delete(&machine.relay);
        let discard = async { while machine.printed.recv().await.is_some() {} };
        let answered = tokio::select! {
            answer = tokio::time::timeout(KILL_TIMEOUT, killed) => answer.is_ok(),
            () = discard => false,
        };
        if !answered {
            self.machine = None;
        }
    }
}

impl Machine {
    async fn start(docker: &Docker, image: &str, config: &Config) -> Result<Self, SandboxError> {
        let (container, streams) = Container::start(docker, image, config).await?;
        let (relay, printed) = Relay::new(streams);
        Ok(Self { container, relay: Arc::new(relay), printed })
    }

    /// Returns their path in the container.
    async fn add_packages(
        &mut self,
        files: &Files,
        number: usize,
        folder: &Path,
    ) -> Result<String, SandboxError> {
        let (folder, path) = (folder.to_owned(), format!("/packages/{number}"));
        let archive = setup::blocking(move || Ok(image::archive(&folder)?)).await?;
        // Each file takes whole pages, and an inode.
        self.container.add_memory(2 * archive.len()).await?;
        files.call("unpack", &[json!(path)], &archive).await?;
        Ok(path)
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        // A handle to the workspace must not keep the container alive.
        self.relay.disconnect();
    }
}

impl Session {
    async fn start(relay: &Relay, config: &Config) -> io::Result<Self> {
        let mut kernel =
            Kernel::start(relay, config.allow_subprocess, framing::max_body(config)).await?;
        let hello = kernel.receive().await?;
        let pid =
            Value::decode(&hello.body, 64).ok().and_then(|pid| pid.as_i64()).unwrap_or_default();
        // The gateway would not say that a kernel has died until seconds later, nor why.
        let watch =
            relay.call("watch", &[json!(pid), json!(config::bytes(config.memory_mb))], &[], 64);
        let death = watch.map(|cause| match cause.map(String::from_utf8) {
            Ok(Ok(cause)) if cause == "memory" => Fault::OutOfMemory,
            Ok(cause) => match cause.unwrap_or_default().parse() {
                Ok(status) => crashed(format!("it ended with {}", ExitStatus::from_raw(status))),
                Err(_) => crashed("it was killed"),
            },
            Err(error) => crashed(error),
        });
        Ok(Self { kernel, pid, death: death.fuse().boxed() })
    }
}

#[async_trait]
impl RemotePythonExecutor for DockerExecutor {
    fn name(&self) -> &'static str {
        "docker"
    }

    fn workspace(&self) -> Arc<dyn Workspace> {
        self.files.clone()
    }

    fn package_target(&self) -> Option<PackageTarget> {
        Some(self.target.clone())
    }

    async fn share_packages(&mut self, folder: &Path) -> Result<String, SandboxError> {
        if self.built_in.as_deref() == Some(folder) {
            return Ok(image::PACKAGES.into());
        }
        self.revive().await?;
        let machine = self.machine.as_mut().ok_or(SandboxError::Closed)?;
        let path = machine.add_packages(&self.files, self.sent.len(), folder).await?;
        self.sent.push(folder.into());
        Ok(path)
    }

    async fn prepare(&mut self) -> Result<(), SandboxError> {
        self.revive().await
    }

    async fn send(&mut self, frame: Frame) -> Result<(), Fault> {
        let kernel = &mut self.session.as_mut().ok_or(Fault::Interrupted)?.kernel;
        if frame.kind == FrameKind::Request {
            kernel.settle().await;
            self.phase = Phase::Running;
        }
        kernel.send(frame).map_err(crashed)
    }

    async fn receive(&mut self) -> Result<Frame, Fault> {
        loop {
            if let Some(next) = self.ready.pop_front() {
                match &next {
                    Ok(frame) if frame.kind.ends_request() => self.phase = Phase::Idle,
                    Ok(_) => {}
                    // It will never end, so there is nothing to wait for.
                    Err(_) => self.phase = Phase::Running,
                }
                return next;
            }
            let (Some(session), Some(machine)) = (&mut self.session, &mut self.machine) else {
                return Err(Fault::Interrupted);
            };
            let ready = &mut self.ready;
            let arrival = async {
                let next = tokio::select! {
                    Some(output) = machine.printed.recv() => return ready.push_back(Ok(output)),
                    message = session.kernel.receive() => message.map_err(crashed).and_then(Message::into_frame),
                    fault = &mut session.death => Err(fault),
                };
                // What was printed before it has arrived already, and goes first.
                let earlier =
                    (0..machine.printed.len()).map_while(|_| machine.printed.try_recv().ok());
                ready.extend(earlier.map(Ok).chain([next]));
            };
            if self.phase.until_reminder(arrival).await.is_none() {
                self.signal();
            }
        }
    }

    fn interrupt(&mut self) {
        if self.phase.interrupt() {
            self.signal();
        }
    }

    async fn recover(&mut self) -> Result<State, SandboxError> {
        self.phase.drain(self).await;
        if self.phase == Phase::Idle && self.session.is_some() {
            return Ok(State::Kept);
        }
        self.phase = Phase::Idle;
        self.ready.clear();
        self.stop_kernel().await;
        Ok(State::Lost)
    }

    fn is_alive(&self) -> bool {
        self.machine.as_ref().is_some_and(|machine| machine.relay.is_connected())
    }

    async fn cleanup(&mut self) -> Result<(), SandboxError> {
        self.session = None;
        if let Some(machine) = self.machine.take() {
            machine.container.remove().await;
        }
        Ok(())
    }
}
