//! All that is the same on every backend.

mod audit;
mod builder;
mod capture;
mod clock;
mod exchange;
mod fork;
mod packages;
#[cfg(feature = "daemon")]
pub(crate) mod relay;
mod report;
mod requests;
mod run;
mod save;
mod saved_files;
mod variables;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use self::audit::Audit;
pub use self::builder::SandboxBuilder;
use self::capture::Capture;
pub(crate) use self::capture::truncate;
pub use self::clock::Canceller;
use self::exchange::{Ending, Exchange, Stop};
use self::requests::{
    batch, batches, configure_request, request, suits_a_new_kernel, tools_request,
};
pub use self::save::Unsaveable;
use crate::packages::PackageSet;
use crate::step;
use crate::tool::{CALL_METHOD, FINAL_ANSWER};
use crate::{
    Config, ErrorKind, Executor, Fault, Guard, History, InterpreterError, Result, SandboxError,
    State, StepRecord, Tool, Value, Workspace, config,
};

/// The least time for a request that is not a step. Moving a large value can outlast a short
/// step timeout.
const HOUSEKEEPING_TIMEOUT: Duration = Duration::from_secs(30);

/// An isolated Python interpreter that keeps its variables from step to step.
///
/// Dropping it cleans up, too.
pub struct Sandbox {
    config: Box<Config>,
    /// `None` once cleaned up.
    executor: Option<Executor>,
    backend: &'static str,
    backend_reason: String,
    workspace: Arc<dyn Workspace>,
    canceller: Canceller,
    audit: Box<Audit>,
    /// The tools that have a global of their own: not the built-in ones, nor one that a sent
    /// variable hides.
    tool_globals: BTreeSet<String>,
    /// The request that gave the kernel its tools, if it is sure to have them.
    known_tools: Option<Bytes>,
    /// The request that set each variable, to send again to a restarted kernel.
    variables: BTreeMap<String, Bytes>,
    /// Each set of packages, and the request that added it.
    packages: Vec<(Arc<PackageSet>, Bytes)>,
    /// The request that takes a kernel to its working folder, if that is not the workspace.
    folder: Option<Bytes>,
    /// All that was asked for.
    requirements: BTreeSet<String>,
    /// How often the variables have been lost.
    restarts: u64,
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

    /// Its kernel is not set up yet.
    fn new(mut config: Config, executor: Executor, backend_reason: String) -> Self {
        executor.narrow(&mut config);
        Self {
            audit: Audit::new(&config).into(),
            config: config.into(),
            backend: executor.name(),
            backend_reason,
            workspace: executor.workspace(),
            executor: Some(executor),
            canceller: Canceller::default(),
            tool_globals: BTreeSet::new(),
            known_tools: None,
            variables: BTreeMap::new(),
            packages: Vec::new(),
            folder: None,
            requirements: BTreeSet::new(),
            restarts: 0,
            unsettled: false,
            blank: true,
            loss_unreported: false,
            process: std::process::id(),
        }
    }

    async fn open(&mut self, tools: BTreeMap<String, Tool>) -> Result<(), SandboxError> {
        self.adopt_tools(tools)?;
        self.fetch_packages(&self.config.packages.clone()).await?;
        self.make_ready().await
    }

    /// The name of the backend that runs the code.
    pub fn backend(&self) -> &'static str {
        self.backend
    }

    /// Why that backend was chosen.
    pub fn backend_reason(&self) -> &str {
        &self.backend_reason
    }

    /// The id by which other clients can attach to it, on the e2b and sandboxd backends.
    pub fn id(&self) -> Option<&str> {
        self.executor.as_ref()?.id()
    }

    /// A handle to the record of its steps, which also works while a step runs.
    pub fn history(&self) -> History {
        self.audit.history.clone()
    }

    /// Replaces the guard. A fork starts with its parent's.
    pub fn set_guard(&mut self, guard: Guard) {
        self.audit.guard = Some(guard);
    }

    /// Replaces the callback that follows each step. A fork starts with its parent's.
    pub fn set_on_step(&mut self, callback: impl Fn(&StepRecord) + Send + Sync + 'static) {
        self.audit.on_step = Some(Arc::new(callback));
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
        self.check_usable()?;
        self.adopt_tools(tools.into_iter().map(|(name, tool)| (name.into(), tool)).collect())?;
        // The kernel knows only their names and their documentation.
        let request = self.tools_request();
        if self.known_tools.take().as_ref() != Some(&request) && !self.offer_introduction()? {
            self.call(request.clone()).await?;
        }
        self.known_tools = Some(request);
        Ok(())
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
        crate::guard::check_names(&self.config.rules, &tools)?;
        self.tool_globals = tools.keys().filter(has_global).cloned().collect();
        self.audit.tools = tools;
        Ok(())
    }

    fn tools_request(&self) -> Bytes {
        tools_request(&self.tool_globals, &self.audit.tools)
    }

    /// Returns whether the backend sees to it that the kernel has these settings and tools.
    fn offer_introduction(&mut self) -> Result<bool, SandboxError> {
        let executor = self.executor.as_mut().ok_or(SandboxError::Closed)?;
        let tools = || tools_request(&self.tool_globals, &self.audit.tools);
        Ok(executor.adopt_introduction(&|| vec![configure_request(&self.config), tools()]))
    }

    /// Brings a new kernel up to date with all that the host has sent.
    async fn set_up_kernel(&mut self) -> Result<(), SandboxError> {
        self.executor()?.prepare().await?;
        let introduce = !self.offer_introduction()?;
        let configure = (introduce && !suits_a_new_kernel(&self.config))
            .then(|| configure_request(&self.config));
        let tools = (introduce && !self.tool_globals.is_empty()).then(|| self.tools_request());
        let packages = self.packages.iter().map(|(_, request)| request.clone());
        let requests =
            configure.into_iter().chain(self.folder.clone()).chain(packages).chain(tools);
        let requests: Vec<_> = requests.chain(self.variables.values().cloned()).collect();
        for request in batches(&requests, |each| each).into_iter().map(|each| batch(each.iter())) {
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
        self.make_ready().await?;
        let (ending, stop) = self.exchange(request, is_step, capture).await?;
        let mut state = self.conclude(&ending).await?;
        if is_step && std::mem::take(&mut self.loss_unreported) {
            state = State::Lost;
        }
        Ok(Outcome { ending, stop, state })
    }

    /// Deals with a request that was dropped, and with a kernel that was lost.
    async fn make_ready(&mut self) -> Result<(), SandboxError> {
        self.settle().await?;
        if self.blank {
            self.set_up_kernel().await?;
        }
        Ok(())
    }

    /// Stops the last request, if its future was dropped.
    pub(crate) async fn settle(&mut self) -> Result<(), SandboxError> {
        self.check_usable()?;
        if self.unsettled {
            self.executor()?.interrupt();
            self.loss_unreported |= self.recover().await? == State::Lost;
            self.executor()?.lend_memory(0).await;
        }
        Ok(())
    }

    /// Has the next request start on a new kernel. The files and the packages stay.
    async fn replace_kernel(&mut self) -> Result<(), SandboxError> {
        self.settle().await?;
        self.executor()?.discard_kernel().await?;
        (self.blank, self.loss_unreported) = (true, false);
        Ok(())
    }

    /// Recovers the kernel, if that is what this ending takes.
    async fn conclude(&mut self, ending: &Ending) -> Result<State, SandboxError> {
        let abandon = match ending {
            Ending::Done(_) => false,
            // What it allocated is still held, and would starve the steps to come.
            Ending::Failed(failure) => {
                failure.kind == ErrorKind::Memory && self.executor()?.can_roll_back()
            }
            Ending::Fault(_) => true,
        };
        let state = if abandon { self.recover().await? } else { State::Kept };
        self.unsettled = false;
        Ok(state)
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
        let audit = is_step.then_some(&mut *self.audit);
        self.unsettled = true;
        // A cancel is meant for the request that waits for the set-up, and is kept for it.
        let ignored = self.blank.then(Canceller::default);
        let canceller = ignored.as_ref().unwrap_or(&self.canceller);
        let exchange = Exchange::new(executor, &self.config, audit, canceller, capture);
        match exchange.run(request, timeout).await {
            // It stays unsettled, so the next request finds out what became of the kernel.
            (Ending::Fault(Fault::Unavailable { problem, advice }), _) => {
                Err(SandboxError::Unavailable { problem, advice })
            }
            ended => Ok(ended),
        }
    }

    async fn recover(&mut self) -> Result<State, SandboxError> {
        let state = self.executor()?.recover().await?;
        self.blank |= state == State::Lost;
        self.restarts += u64::from(state == State::Lost);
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

    fn executor(&mut self) -> Result<&mut Executor, SandboxError> {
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
