//! A kernel that a daemon hosts, reached over a websocket.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::FutureExt;
use serde_json::json;

use super::Api;
use super::files::Files;
use super::lease::{Address, Lease};
use super::link::{self, Control, Notice, Terms};
use super::socket::{Event, PATIENCE, Socket};
use crate::backend::framing::{self, crashed};
use crate::{
    Config, Executor, Fault, Frame, FrameKind, RemotePythonExecutor, SandboxError, State,
    Workspace, config,
};

/// How often one request follows its sandbox to another replica.
const MAX_MOVES: u32 = 12;
/// Added to the wait before each further move. A load balancer may go on choosing a replica that
/// is stopping for some seconds.
const BACKOFF: Duration = Duration::from_millis(100);

pub(crate) struct SandboxdExecutor {
    lease: Lease,
    terms: Terms,
    max_frame: usize,
    /// `None` once it has broken. The next request connects again.
    socket: Option<Socket>,
    last_used: Instant,
    introduction: Vec<Bytes>,
    is_introduced: bool,
    phase: Phase,
    /// What the daemon's last recovery made of the variables.
    recovered: State,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Idle,
    /// An order has gone out, and waits for its turn.
    Queued {
        is_request: bool,
    },
    Running,
}

/// What takes a turn at the kernel.
enum Order {
    Request(Bytes),
    Install(Control),
}

impl SandboxdExecutor {
    pub(crate) async fn start(config: &Config) -> Result<Self, SandboxError> {
        super::refuse_mounts(config)?;
        let (own, defaults) = (&config.sandboxd, Config::default());
        let chosen = |value: u32, default| (value != default).then_some(value);
        let settings = json!({
            "templateID": own.template,
            "metadata": own.metadata,
            "memoryMB": chosen(config.memory_mb, defaults.memory_mb),
            "pinfold": {
                "workspace_mb": chosen(config.workspace_mb, defaults.workspace_mb),
                "allow_subprocess": config.allow_subprocess,
            },
        });
        let (api, id) = (Api::sandboxd(own)?, own.sandbox_id.as_deref());
        let lease = Lease::take(api, id, own.lifetime, config.network, settings).await?;
        let mut executor = Self::join(lease, framing::max_body(config)).await?;
        let Some(setting) = excess(config, &executor.terms) else { return Ok(executor) };
        executor.cleanup().await.ok();
        Err(SandboxError::unavailable(
            format!("the sandbox's template does not allow this `{setting}`"),
            "choose another `sandboxd.template`, or change it in the daemon's config",
        ))
    }

    async fn join(lease: Lease, max_frame: usize) -> Result<Self, SandboxError> {
        let (socket, terms) = Socket::connect(&lease.address, max_frame).await?;
        Ok(Self {
            lease,
            terms,
            max_frame,
            socket: Some(socket),
            last_used: Instant::now(),
            introduction: Vec::new(),
            is_introduced: false,
            phase: Phase::Idle,
            recovered: State::Kept,
        })
    }

    /// Connects again if it has to.
    async fn reconnect(&mut self) -> Result<(), SandboxError> {
        // A socket that closed while nothing was asked of it is best found out before anything is.
        if self.last_used.elapsed() > Duration::from_millis(100) {
            tokio::task::yield_now().await;
        }
        self.socket.take_if(Socket::is_closed);
        if self.socket.is_none() {
            let (socket, terms) = Socket::connect(&self.lease.address, self.max_frame).await?;
            if terms.restarts != self.terms.restarts {
                self.recovered = State::Lost;
            }
            (self.socket, self.terms, self.is_introduced) = (Some(socket), terms, false);
        }
        Ok(())
    }

    /// Sends an order, and waits until the daemon accepts it. It is sent again only on the
    /// daemon's word that it was not started.
    async fn order(&mut self, order: Order) -> Result<(), Fault> {
        for moves in 0..MAX_MOVES {
            if moves > 1 {
                tokio::time::sleep(BACKOFF * (moves - 1)).await;
            }
            self.reconnect().await?;
            let is_request = matches!(order, Order::Request(_));
            if is_request && self.recovered == State::Lost {
                return Err(crashed("that happened while this client was away"));
            }
            let socket = self.socket.as_mut().ok_or_else(|| lost("it is closed"))?;
            for (number, request) in (0..).zip(&self.introduction).filter(|_| !self.is_introduced) {
                socket.queue_frame(link::encode_introduction(number, request));
            }
            match &order {
                Order::Request(request) => socket.queue_frame(request.clone()),
                Order::Install(control) => socket.queue_control(control),
            }
            (self.phase, self.is_introduced) = (Phase::Queued { is_request }, true);
            match self.next().await? {
                Event::Notice(Notice::Accepted) => return Ok(()),
                Event::Notice(Notice::Moved) => {}
                _ => return Err(self.disconnect("it sent a message out of turn")),
            }
        }
        Err(self.disconnect("the sandbox keeps moving"))
    }

    /// Dropping the future loses nothing.
    async fn next(&mut self) -> Result<Event, Fault> {
        let socket = self.socket.as_mut().ok_or_else(|| lost("it is closed"))?;
        let event = socket.read().await.map_err(|cause| self.disconnect(&cause))?;
        self.last_used = Instant::now();
        self.phase = match (&event, self.phase) {
            (Event::Frame(frame), _) if frame.kind.ends_request() => Phase::Idle,
            (Event::Notice(Notice::Accepted), Phase::Queued { is_request: true }) => Phase::Running,
            (Event::Frame(_) | Event::Notice(Notice::Recovered { fault: None, .. }), phase) => {
                phase
            }
            (Event::Notice(_), _) => Phase::Idle,
        };
        match event {
            Event::Notice(Notice::Refused { problem, advice }) => {
                Err(Fault::Unavailable { problem, advice })
            }
            Event::Notice(Notice::Recovered { ref fault, state, restarts }) => {
                (self.recovered, self.terms.restarts) = (state, restarts);
                fault.clone().map_or(Ok(event), Err)
            }
            Event::Notice(Notice::Moved) => {
                self.socket = None;
                Ok(event)
            }
            event => Ok(event),
        }
    }

    fn disconnect(&mut self, cause: &str) -> Fault {
        (self.socket, self.phase) = (None, Phase::Idle);
        lost(cause)
    }

    fn files(&self, root: &str) -> Arc<dyn Workspace> {
        let (address, limit) = (self.lease.address.clone(), config::bytes(self.terms.workspace_mb));
        Arc::new(Files { address, root: root.into(), limit })
    }
}

#[async_trait]
impl RemotePythonExecutor for SandboxdExecutor {
    fn name(&self) -> &'static str {
        "sandboxd"
    }

    fn id(&self) -> Option<&str> {
        Some(self.lease.id())
    }

    fn workspace(&self) -> Arc<dyn Workspace> {
        self.files(".")
    }

    fn temp_folder(&self) -> Option<Arc<dyn Workspace>> {
        Some(self.files(if self.terms.has_tmp { "/tmp" } else { link::TMPDIR }))
    }

    fn narrow(&self, config: &mut Config) {
        let terms = &self.terms;
        let least = |ours: Option<f64>, theirs: Option<f64>| {
            ours.into_iter().chain(theirs).reduce(f64::min)
        };
        config.timeout = least(config.timeout, terms.timeout);
        config.wall_timeout = least(config.wall_timeout, terms.wall_timeout);
        config.max_value_mb = config.max_value_mb.min(terms.max_value_mb.max(1));
        (config.memory_mb, config.workspace_mb) = (terms.memory_mb, terms.workspace_mb);
        (config.network, config.allow_subprocess) = (terms.network, terms.allow_subprocess);
        config.packages.extend(terms.packages.iter().cloned());
    }

    fn adopt_introduction(&mut self, requests: &dyn Fn() -> Vec<Bytes>) -> bool {
        (self.introduction, self.is_introduced) = (requests(), false);
        true
    }

    async fn install_packages(&mut self, requirements: &[String]) -> Result<(), SandboxError> {
        match self.order(Order::Install(Control::Install(requirements.into()))).await {
            Err(Fault::Unavailable { problem, advice }) => {
                Err(SandboxError::Unavailable { problem, advice })
            }
            Err(fault) => Err(SandboxError::unavailable(
                format!("the install failed: {fault:?}"),
                "try again",
            )),
            Ok(()) => Ok(()),
        }
    }

    async fn send(&mut self, frame: Frame) -> Result<(), Fault> {
        let encoded = link::encode(&frame);
        if frame.kind == FrameKind::Request {
            return self.order(Order::Request(encoded)).await;
        }
        let Some(socket) = &mut self.socket else { return Ok(()) };
        socket.queue_frame(encoded);
        socket.flush().await.map_err(|cause| lost(&cause))
    }

    async fn receive(&mut self) -> Result<Frame, Fault> {
        loop {
            if let Event::Frame(frame) = self.next().await? {
                return Ok(frame);
            }
        }
    }

    fn interrupt(&mut self) {
        if let Some(socket) = self.socket.as_mut().filter(|_| self.phase != Phase::Idle) {
            socket.queue_control(&Control::Interrupt);
            tokio::task::unconstrained(socket.flush()).now_or_never();
        }
    }

    async fn recover(&mut self) -> Result<State, SandboxError> {
        let drain = async { while self.phase != Phase::Idle && self.next().await.is_ok() {} };
        tokio::time::timeout(PATIENCE, drain).await.ok();
        if self.phase != Phase::Idle {
            self.disconnect("");
        }
        self.reconnect().await?;
        Ok(std::mem::take(&mut self.recovered))
    }

    fn can_roll_back(&self) -> bool {
        self.terms.can_roll_back
    }

    async fn fork(&mut self, skip: bool) -> Result<Option<Executor>, SandboxError> {
        let Lease { address: Address { api, .. }, lifetime, .. } = &self.lease;
        let settings = json!({"timeout": lifetime, "pinfold": {"skip_unsaveable": skip}});
        let lease =
            Lease::new(api.clone(), api.fork(self.lease.id(), &settings).await?, *lifetime, true);
        Ok(Some(Box::new(Self::join(lease, self.max_frame).await?)))
    }

    async fn cleanup(&mut self) -> Result<(), SandboxError> {
        self.socket = None;
        self.lease.end().await
    }
}

/// A setting in which the user has asked for more than the template gives.
fn excess(config: &Config, terms: &Terms) -> Option<&'static str> {
    let defaults = Config::default();
    let longer = |ours, default, theirs| {
        ours != default && config::duration(ours) > config::duration(theirs)
    };
    let larger = |ours, default, theirs| ours != default && ours > theirs;
    let excesses = [
        ("network", config.network && !terms.network),
        ("allow_subprocess", config.allow_subprocess && !terms.allow_subprocess),
        ("timeout", longer(config.timeout, defaults.timeout, terms.timeout)),
        ("wall_timeout", longer(config.wall_timeout, defaults.wall_timeout, terms.wall_timeout)),
        ("memory_mb", larger(config.memory_mb, defaults.memory_mb, terms.memory_mb)),
        ("max_value_mb", larger(config.max_value_mb, defaults.max_value_mb, terms.max_value_mb)),
    ];
    excesses.into_iter().find_map(|(setting, exceeds)| exceeds.then_some(setting))
}

fn lost(cause: &str) -> Fault {
    Fault::Unavailable {
        problem: format!(
            "the connection to sandboxd broke ({cause}), and the request may have run"
        ),
        advice: "the next one connects again, and finds the variables if the sandbox lives".into(),
    }
}
