//! A container that runs the Jupyter Kernel Gateway, with the kernel inside IPython.

mod container;
mod engine;
mod files;
mod gateway;
mod image;
mod relay;

use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};
use std::time::Duration;

use async_trait::async_trait;
use bollard::Docker;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::json;

use self::container::Container;
use self::files::Files;
use self::gateway::Kernel;
use self::relay::{Printed, Relay};
use super::framing::{self, Message, crashed};
use super::signalled::Phase;
use crate::{
    Config, Executor, Fault, Frame, FrameKind, Meter, PackageTarget, RemotePythonExecutor,
    SandboxError, Siblings, State, Value, Workspace, config, packages, setup,
};

/// Generous, since many may be starting at once on a small machine.
const START_TIMEOUT: Duration = Duration::from_mins(2);
/// A relay that takes longer to kill a kernel is given up, and the workspace with it.
const RELAY_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct DockerExecutor {
    home: Arc<Home>,
    /// Whether the container is its own, to replace and to remove.
    owns_container: bool,
    machine: Option<Machine>,
    /// `None` after a fault. The next request starts another, so that the fault is reported at once.
    session: Option<Session>,
    phase: Phase,
    listening: Option<Arc<()>>,
    ready: VecDeque<Result<Frame, Fault>>,
}

/// What the kernels in one container share.
struct Home {
    docker: Docker,
    config: Config,
    image: String,
    target: PackageTarget,
    /// The folder of packages that is in the image, and those that were sent later.
    built_in: Option<PathBuf>,
    sent: parking_lot::Mutex<Vec<PathBuf>>,
    files: Files,
}

/// One kernel's use of a running container.
struct Machine {
    container: Option<Container>,
    relay: Arc<Relay>,
    printed: Printed,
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

        let runtime = Box::pin(image::runtime(&docker, &config.docker)).await?;
        let packages = packages::install(runtime.target.clone(), &config.packages, None).await?;
        let built_in = packages.filter(|_| config.docker.image.is_none());
        let image = match &built_in {
            Some(packages) => Box::pin(image::with_packages(&docker, &runtime, packages)).await?,
            None => runtime.tag,
        };
        let machine = Box::pin(Machine::start(&docker, &image, config)).await?;
        let home = Home {
            files: Files::new(Arc::clone(&machine.relay), config::bytes(config.workspace_mb)),
            docker,
            config: config.clone(),
            image,
            target: runtime.target,
            built_in: built_in.map(|packages| packages.folder.clone()),
            sent: parking_lot::Mutex::default(),
        };
        Self::start_in(Arc::new(home), Some(machine)).await
    }

    async fn start_in(home: Arc<Home>, own: Option<Machine>) -> Result<Self, SandboxError> {
        let mut executor = Self {
            home,
            owns_container: own.is_some(),
            machine: own,
            session: None,
            phase: Phase::Idle,
            listening: None,
            ready: VecDeque::new(),
        };
        match executor.revive().await {
            Ok(()) => Ok(executor),
            Err(error) => {
                executor.cleanup().await.ok();
                Err(error)
            }
        }
    }

    /// Starts whatever is not running: the container, with its packages, and the kernel.
    async fn revive(&mut self) -> Result<(), SandboxError> {
        if self.session.is_some() {
            return Ok(());
        }
        if !self.machine.as_ref().is_some_and(|machine| machine.relay.is_connected()) {
            self.cleanup().await?;
            self.machine = Some(if self.owns_container {
                Machine::replace(&self.home).await?
            } else {
                Machine::new(None, self.home.files.relay())?
            });
        }
        let Some(Machine { relay, printed, .. }) = &mut self.machine else {
            return Err(SandboxError::Closed);
        };
        let started = tokio::select! {
            started = tokio::time::timeout(START_TIMEOUT, Session::start(relay, printed.pipes, &self.home.config)) => started.unwrap_or_else(|late| Err(late.into())),
            // The last kernel's output is of no use any more.
            () = async { while printed.backlog.recv().await.is_some() {} } => Err(relay::gone()),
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
        let discard = async { while machine.printed.backlog.recv().await.is_some() {} };
        let answered = tokio::select! {
            answer = tokio::time::timeout(RELAY_TIMEOUT, killed) => answer.is_ok(),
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
        Ok(Self::new(Some(container), Arc::new(Relay::new(streams)))?)
    }

    fn new(container: Option<Container>, relay: Arc<Relay>) -> io::Result<Self> {
        Ok(Self { container, printed: relay.printed()?, relay })
    }

    /// A new container, with the packages of the one that has gone.
    async fn replace(home: &Home) -> Result<Self, SandboxError> {
        let mut machine = Self::start(&home.docker, &home.image, &home.config).await?;
        home.files.move_to(Arc::clone(&machine.relay));
        let sent = home.sent.lock().clone();
        for (number, folder) in sent.iter().enumerate() {
            machine.add_packages(&home.files, number, folder).await?;
        }
        Ok(machine)
    }

    async fn add_packages(
        &mut self,
        files: &Files,
        number: usize,
        folder: &Path,
    ) -> Result<(), SandboxError> {
        let folder = folder.to_owned();
        let archive = setup::blocking(move || Ok(setup::archive::of_folder(&folder)?)).await?;
        if let Some(container) = &mut self.container {
            // Each file takes whole pages, and an inode.
            container.add_memory(2 * archive.len()).await?;
        }
        files.call("unpack", &[json!(package_path(number))], &archive).await?;
        Ok(())
    }
}

fn package_path(number: usize) -> String {
    format!("/packages/{number}")
}

impl Drop for Machine {
    fn drop(&mut self) {
        // A handle to the workspace must not keep the container alive.
        if self.container.is_some() {
            self.relay.disconnect();
        }
    }
}

impl Session {
    async fn start(relay: &Relay, pipes: u32, config: &Config) -> io::Result<Self> {
        let mut kernel =
            Kernel::start(relay, pipes, config.allow_subprocess, framing::max_body(config)).await?;
        let hello = kernel.receive().await?;
        let pid =
            Value::decode(&hello.body, 64).ok().and_then(|pid| pid.as_i64()).unwrap_or_default();
        // The gateway would not say that a kernel has died until seconds later, nor why.
        let watch =
            relay.call("watch", &[json!(pid), json!(config::bytes(config.memory_mb))], &[], 64);
        let death = watch.map(|cause| cause.map_or_else(crashed, |cause| framing::death(&cause)));
        Ok(Self { kernel, pid, death: death.fuse().boxed() })
    }
}

#[async_trait]
impl RemotePythonExecutor for DockerExecutor {
    fn name(&self) -> &'static str {
        "docker"
    }

    fn workspace(&self) -> Arc<dyn Workspace> {
        Arc::new(self.home.files.clone())
    }

    fn temp_folder(&self) -> Option<Arc<dyn Workspace>> {
        Some(Arc::new(self.home.files.temp()))
    }

    fn meter(&self) -> Option<Arc<dyn Meter>> {
        // The reading covers the whole container.
        self.owns_container.then(|| Arc::new(self.home.files.clone()) as _)
    }

    fn siblings(&self) -> Option<Arc<dyn Siblings>> {
        Some(Arc::new(Arc::clone(&self.home)))
    }

    fn package_target(&self) -> Option<PackageTarget> {
        Some(self.home.target.clone())
    }

    async fn share_packages(&mut self, folder: &Path) -> Result<String, SandboxError> {
        if self.home.built_in.as_deref() == Some(folder) {
            return Ok(image::PACKAGES.into());
        }
        let sent = self.home.sent.lock().clone();
        if let Some(number) = sent.iter().position(|each| each == folder) {
            return Ok(package_path(number));
        }
        self.revive().await?;
        let machine = self.machine.as_mut().ok_or(SandboxError::Closed)?;
        machine.add_packages(&self.home.files, sent.len(), folder).await?;
        self.home.sent.lock().push(folder.into());
        Ok(package_path(sent.len()))
    }

    async fn lend_memory(&mut self, bytes: usize) {
        if let (Some(session), Some(machine)) = (&self.session, &self.machine) {
            let lent = machine.relay.call("lend", &[json!(session.pid), json!(bytes)], &[], 0);
            tokio::time::timeout(RELAY_TIMEOUT, lent).await.ok();
        }
    }

    async fn discard_kernel(&mut self) -> Result<(), SandboxError> {
        self.stop_kernel().await;
        Ok(())
    }

    async fn prepare(&mut self) -> Result<(), SandboxError> {
        self.revive().await
    }

    async fn send(&mut self, frame: Frame) -> Result<(), Fault> {
        let kernel = &mut self.session.as_mut().ok_or(Fault::Interrupted)?.kernel;
        if frame.kind == FrameKind::Request {
            kernel.settle().await;
            self.phase = Phase::Running;
            self.listening = self.machine.as_ref().and_then(|machine| machine.printed.listen());
        }
        kernel.send(frame).map_err(crashed)
    }

    async fn receive(&mut self) -> Result<Frame, Fault> {
        loop {
            if let Some(next) = self.ready.pop_front() {
                match &next {
                    Ok(frame) if frame.kind.ends_request() => {
                        (self.phase, self.listening) = (Phase::Idle, None);
                    }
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
                    Some(output) = machine.printed.backlog.recv() => return ready.push_back(Ok(output)),
                    message = session.kernel.receive() => message.map_err(crashed).and_then(Message::into_frame),
                    fault = &mut session.death => Err(fault),
                };
                // What was printed before it has arrived already, and goes first.
                let backlog = &mut machine.printed.backlog;
                let earlier = (0..backlog.len()).map_while(|_| backlog.try_recv().ok());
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
        if !self.owns_container {
            self.stop_kernel().await;
        }
        self.session = None;
        if let Some(Machine { container: Some(container), .. }) = &self.machine.take() {
            container.remove().await;
        }
        Ok(())
    }
}

#[async_trait]
impl Siblings for Arc<Home> {
    async fn start(&self) -> Result<Executor, SandboxError> {
        Ok(Box::new(Box::pin(DockerExecutor::start_in(Arc::clone(self), None)).await?))
    }
}
