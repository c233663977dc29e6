//! All that is the same on every backend.

mod builder;
mod capture;
mod clock;
mod exchange;
mod packages;
mod report;
mod run;
mod variables;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

pub use self::builder::SandboxBuilder;
use self::capture::Capture;
pub use self::clock::Canceller;
use self::exchange::{Ending, Exchange, FINAL_ANSWER, Stop};
use crate::packages::PackageSet;
use crate::step::{self, HIDDEN_ATTRIBUTES};
use crate::{
    Config, Dialect, ErrorKind, InterpreterError, RemotePythonExecutor, Result, SandboxError,
    State, Tool, Value, Workspace, config,
};

/// What smolagents authorizes besides the user's list.
const BASE_MODULES: &[&str] = &[
    "collections",
    "datetime",
    "itertools",
    "math",
    "queue",
    "random",
    "re",
    "stat",
    "statistics",
    "time",
    "unicodedata",
];

/// The tool behind the methods of an [`Object::Handle`](crate::Object::Handle).
const CALL_METHOD: &str = "_pinfold_call_method";

/// The least time for a request that is not a step. Moving a large value can outlast a short
/// step timeout.
const HOUSEKEEPING_TIMEOUT: Duration = Duration::from_secs(30);

/// An isolated Python interpreter that keeps its variables from step to step.
///
/// Dropping it cleans up, too.
pub struct Sandbox {
    config: Config,
    /// `None` once cleaned up.
    executor: Option<Box<dyn RemotePythonExecutor>>,
    backend: &'static str,
    backend_reason: String,
    workspace: Arc<dyn Workspace>,
    canceller: Canceller,
    tools: BTreeMap<String, Tool>,
    /// The tools that have a global of their own: not the built-in ones, nor one that a sent
    /// variable hides.
    tool_globals: BTreeSet<String>,
    /// The request that set each variable, to send again to a restarted kernel.
    variables: BTreeMap<String, Bytes>,
    /// Each set of packages, and the request that added it.
    packages: Vec<(Arc<PackageSet>, Bytes)>,
    steps: u64,
    /// Set during a request. Found set, it means that the request's future was dropped.
    unsettled: bool,
    /// Whether the kernel is a new one that has not been fully set up.
    blank: bool,
    /// Whether abandoning a dropped request lost the variables, and no step has said so yet.
    loss_unreported: bool,
    process: u32,
}

/// How a request ended, once the kernel is ready for the next.
struct Outcome {
    ending: Ending,
    stop: Option<Stop>,
    state: State,
}

impl Sandbox {
    /// Starts from the defaults, the file that `PINFOLD_CONFIG` names and `PINFOLD_*` variables.
    pub fn builder() -> SandboxBuilder {
        SandboxBuilder::from_environment()
    }

    async fn open(
        config: Config,
        executor: Box<dyn RemotePythonExecutor>,
        backend_reason: String,
        tools: BTreeMap<String, Tool>,
    ) -> Result<Self> {
        let mut sandbox = Self {
            config,
            backend: executor.name(),
            backend_reason,
            workspace: executor.workspace(),
            executor: Some(executor),
            canceller: Canceller::default(),
            tools: BTreeMap::new(),
            tool_globals: BTreeSet::new(),
            variables: BTreeMap::new(),
            packages: Vec::new(),
            steps: 0,
            unsettled: false,
            blank: true,
            loss_unreported: false,
            process: std::process::id(),
        };
        sandbox.adopt_tools(tools)?;
        sandbox.fetch_packages(&sandbox.config.packages.clone()).await?;
        sandbox.set_up_kernel().await?;
        Ok(sandbox)
    }

    /// The name of the backend that runs the code.
    pub fn backend(&self) -> &'static str {
        self.backend
    }

    /// Why that backend was chosen.
    pub fn backend_reason(&self) -> &str {
        &self.backend_reason
    }

    /// The settings in force.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// A handle that stops the running step.
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// A handle to the workspace's files, which also works while a step runs.
    pub fn workspace(&self) -> Arc<dyn Workspace> {
        Arc::clone(&self.workspace)
    }

    /// Reads a file in the workspace.
    pub async fn read_file(&self, path: &str) -> Result<Vec<u8>> {
        Ok(self.workspace.read_file(path).await?)
    }

    /// Writes a file in the workspace, and any folders above it.
    pub async fn write_file(&self, path: &str, data: impl AsRef<[u8]>) -> Result<()> {
        Ok(self.workspace.write_file(path, data.as_ref()).await?)
    }

    /// Replaces the set of tools.
    pub async fn send_tools(
        &mut self,
        tools: impl IntoIterator<Item = (impl Into<String>, Tool)>,
    ) -> Result<()> {
        self.adopt_tools(tools.into_iter().map(|(name, tool)| (name.into(), tool)).collect())?;
        self.call(self.tools_request()).await.map(drop)
    }

    /// Stops the sandbox and removes its workspace. Calling it again does nothing.
    pub async fn cleanup(&mut self) -> Result<()> {
        if self.check_usable().is_err() {
            return Ok(());
        }
        // Files that the code left open are flushed, where they can outlive the sandbox.
        if !self.unsettled && !self.blank && self.config.mounts.iter().any(|mount| mount.writable) {
            self.call(request("finish", [])).await.ok();
        }
        match self.executor.take() {
            Some(mut executor) => Ok(executor.cleanup().await?),
            None => Ok(()),
        }
    }

    fn adopt_tools(&mut self, tools: BTreeMap<String, Tool>) -> Result<(), SandboxError> {
        if let Some(name) = tools.keys().find(|name| !step::is_identifier(name)) {
            let problem =
                format!("code could not call a tool named {name:?}; use a Python identifier");
            return Err(SandboxError::Config(problem));
        }
        let has_global = |name: &&String| {
            ![FINAL_ANSWER, CALL_METHOD].contains(&name.as_str())
                && !self.variables.contains_key(*name)
        };
        self.tool_globals = tools.keys().filter(has_global).cloned().collect();
        self.tools = tools;
        Ok(())
    }

    fn tools_request(&self) -> Bytes {
        let docs = self.tool_globals.iter().map(|name| (name, self.tools[name].doc.clone()));
        request("set_tools", [Value::dict(docs)])
    }

    /// `None` if the kernel's defaults will do.
    fn configure_request(&self) -> Option<Bytes> {
        let Config { env, authorized_imports, dialect, allow_pickle, .. } = &self.config;
        let policy = authorized_imports.as_ref().map(|listed| {
            let modules = listed.iter().map(String::as_str).chain(BASE_MODULES.iter().copied());
            let modules: BTreeSet<_> = modules.collect();
            Value::Tuple(vec![Vec::from_iter(modules).into(), HIDDEN_ATTRIBUTES.to_vec().into()])
        });
        let smolagents = *dialect == Dialect::Smolagents;
        (!env.is_empty() || policy.is_some() || smolagents || *allow_pickle).then(|| {
            request(
                "configure",
                [Value::dict(env), policy.into(), smolagents.into(), (*allow_pickle).into()],
            )
        })
    }

    /// Brings a new kernel up to date with all that the host has sent.
    async fn set_up_kernel(&mut self) -> Result<(), SandboxError> {
        self.executor()?.prepare().await?;
        let tools = (!self.tool_globals.is_empty()).then(|| self.tools_request());
        let packages = self.packages.iter().map(|(_, request)| request.clone());
        let requests = self.configure_request().into_iter().chain(packages).chain(tools);
        for request in requests.chain(self.variables.values().cloned()).collect::<Vec<_>>() {
            let (ending, _) = self.exchange(request, false, &mut Capture::new(0, None)).await?;
            let error = match ending {
                Ending::Done(_) => continue,
                Ending::Failed(failure) => failure.report("", None, &self.config),
                Ending::Fault(fault) => report::faulted(&fault, &self.config),
            };
            let problem = format!("the {} sandbox could not be set up: {error}", self.backend);
            return Err(SandboxError::unavailable(problem, "run `pinfold doctor`"));
        }
        (self.unsettled, self.blank) = (false, false);
        Ok(())
    }

    /// Reads an answer that should be a list of names.
    fn names(&self, body: &Bytes) -> Vec<String> {
        let Ok(Value::List(names)) = Value::decode(body, self.config.value_limit()) else {
            return Vec::new();
        };
        names.iter().filter_map(Value::as_str).map(String::from).collect()
    }

    /// Makes a request that is not a step.
    async fn call(&mut self, request: Bytes) -> Result<Bytes> {
        self.canceller.reset();
        match self.request(request, false, &mut Capture::new(0, None)).await? {
            Outcome { ending: Ending::Done(body), stop: None, .. } => Ok(body),
            outcome => Err(Box::new(self.error(outcome, "", None)).into()),
        }
    }

    /// Makes a request, and leaves the kernel ready for the next whatever happens in it.
    async fn request(
        &mut self,
        request: Bytes,
        is_step: bool,
        capture: &mut Capture<'_>,
    ) -> Result<Outcome, SandboxError> {
        self.check_usable()?;
        if self.unsettled {
            self.loss_unreported |= self.recover().await? == State::Lost;
        }
        if self.blank {
            self.set_up_kernel().await?;
        }
        let (ending, stop) = self.exchange(request, is_step, capture).await?;
        let abandon = match &ending {
            Ending::Done(_) => false,
            // What it allocated is still held, and would starve the steps to come.
            Ending::Failed(failure) => {
                failure.kind == ErrorKind::Memory && self.executor()?.can_roll_back()
            }
            Ending::Fault(_) => true,
        };
        let mut state = if abandon { self.recover().await? } else { State::Kept };
        if is_step && std::mem::take(&mut self.loss_unreported) {
            state = State::Lost;
        }
        self.unsettled = false;
        Ok(Outcome { ending, stop, state })
    }

    async fn exchange(
        &mut self,
        request: Bytes,
        is_step: bool,
        capture: &mut Capture<'_>,
    ) -> Result<(Ending, Option<Stop>), SandboxError> {
        let executor = self.executor.as_deref_mut().ok_or(SandboxError::Closed)?;
        let timeout = config::duration(self.config.timeout);
        let timeout = if is_step { timeout } else { timeout.max(HOUSEKEEPING_TIMEOUT) };
        let tools = is_step.then_some(&self.tools);
        self.unsettled = true;
        // A cancel is meant for the request that waits for the set-up, and is kept for it.
        let ignored = self.blank.then(Canceller::default);
        let canceller = ignored.as_ref().unwrap_or(&self.canceller);
        let exchange = Exchange::new(executor, &self.config, tools, canceller, capture);
        Ok(exchange.run(request, timeout).await)
    }

    async fn recover(&mut self) -> Result<State, SandboxError> {
        let state = self.executor()?.recover().await?;
        self.blank |= state == State::Lost;
        self.unsettled = false;
        Ok(state)
    }

    /// The error of a request that did not succeed.
    fn error(&self, outcome: Outcome, source: &str, statement: Option<&str>) -> InterpreterError {
        let stopped = outcome.stop.and_then(|stop| report::stopped(&stop, &self.config));
        let mut error = stopped.unwrap_or_else(|| match outcome.ending {
            Ending::Failed(failure) => failure.report(source, statement, &self.config),
            Ending::Fault(fault) => report::faulted(&fault, &self.config),
            Ending::Done(_) => report::faulted(&exchange::broken_protocol(), &self.config),
        });
        error.state = outcome.state;
        if let Some(notice) = report::state_notice(outcome.state) {
            error.message.extend([" ", notice]);
        }
        error
    }

    fn executor(&mut self) -> Result<&mut Box<dyn RemotePythonExecutor>, SandboxError> {
        self.executor.as_mut().ok_or(SandboxError::Closed)
    }

    fn check_usable(&self) -> Result<(), SandboxError> {
        if self.process != std::process::id() {
            return Err(SandboxError::Forked);
        }
        self.executor.as_ref().map(drop).ok_or(SandboxError::Closed)
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // A forked child holds a copy of the parent's sandbox, which is not its to clean up.
        if self.process != std::process::id() {
            std::mem::forget(self.executor.take());
        }
    }
}

impl std::fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sandbox").field("backend", &self.backend).finish_non_exhaustive()
    }
}

/// A call of one of the kernel's methods, with arguments that the host made and knows to be flat.
fn request<const N: usize>(method: &str, arguments: [Value; N]) -> Bytes {
    let call = Value::Tuple([method.into()].into_iter().chain(arguments).collect());
    call.encode(usize::MAX).unwrap_or_default()
}
