//! What a backend must do.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

use crate::{Config, Frame, PackageTarget, SandboxError, State, Workspace};

/// How long an interrupted kernel gets to end its request.
pub(crate) const GRACE: Duration = Duration::from_secs(1);

/// A place where a kernel runs.
///
/// A backend carries frames, stops the kernel and cleans up. Tools, final answers, deadlines and
/// the wording of errors belong to [`Sandbox`](crate::Sandbox), which drives it one request at a
/// time. Start a sandbox on your own backend with [`SandboxBuilder::start_on`].
///
/// Dropping a backend must release all that [`cleanup`](Self::cleanup) does.
///
/// [`SandboxBuilder::start_on`]: crate::SandboxBuilder::start_on
#[async_trait]
pub trait RemotePythonExecutor: Send {
    /// The backend's name, such as `wasm`.
    fn name(&self) -> &'static str;

    /// The files that the code sees in its working directory.
    fn workspace(&self) -> Arc<dyn Workspace>;

    /// The files that the code sees in its folder for temporary files.
    fn temp_folder(&self) -> Option<Arc<dyn Workspace>> {
        None
    }

    /// The id by which another client can attach to this sandbox.
    fn id(&self) -> Option<&str> {
        None
    }

    /// A handle that tells what the kernel uses, during a step too.
    fn meter(&self) -> Option<Arc<dyn Meter>> {
        None
    }

    /// Lowers the limits in `config` to those that a server imposes.
    fn narrow(&self, _config: &mut Config) {}

    /// Offers the requests that give the kernel this sandbox's settings and tools. A backend whose
    /// kernel has other users returns `true`, and repeats them whenever it has served another.
    fn adopt_introduction(&mut self, _requests: &dyn Fn() -> Vec<Bytes>) -> bool {
        false
    }

    /// The interpreter to install packages for, if this backend takes any.
    fn package_target(&self) -> Option<PackageTarget> {
        None
    }

    /// Lets the kernel read a folder of packages on the host. Returns its path for the kernel.
    async fn share_packages(&mut self, folder: &Path) -> Result<String, SandboxError> {
        Ok(folder.to_string_lossy().into_owned())
    }

    /// Installs packages by its own means, for a backend that has no `package_target`.
    async fn install_packages(&mut self, _requirements: &[String]) -> Result<(), SandboxError> {
        Err(SandboxError::Config(format!("the {} backend cannot install packages", self.name())))
    }

    /// Sends a frame to the kernel. A step's clock starts when its request has been sent.
    async fn send(&mut self, frame: Frame) -> Result<(), Fault>;

    /// Waits for the kernel's next frame. Dropping the future must lose nothing.
    async fn receive(&mut self) -> Result<Frame, Fault>;

    /// Asks the running request to stop. It then ends as usual, or with a [`Fault`]. If it does
    /// neither within a second, it is abandoned.
    fn interrupt(&mut self);

    /// Abandons the last request, however far it got.
    ///
    /// Returns what became of the variables: [`State::Lost`] if the next kernel is a new one.
    async fn recover(&mut self) -> Result<State, SandboxError>;

    /// Ends the idle kernel, so that [`prepare`](Self::prepare) starts a new one.
    async fn discard_kernel(&mut self) -> Result<(), SandboxError> {
        Err(SandboxError::Config(format!("the {} backend cannot restart", self.name())))
    }

    /// Starts a new kernel if the last was lost. It is called before the next request, so that a
    /// slow start does not hold up the report of what went wrong.
    async fn prepare(&mut self) -> Result<(), SandboxError> {
        Ok(())
    }

    /// Whether a backend that has waited in a pool is still fit to be handed out.
    fn is_alive(&self) -> bool {
        true
    }

    /// Whether [`recover`](Self::recover) keeps the variables from before the request.
    fn can_roll_back(&self) -> bool {
        false
    }

    /// Lets the kernel go this many bytes past its memory limit, until the next call. It matters
    /// only where a kernel is killed at the limit.
    async fn lend_memory(&mut self, _bytes: usize) {}

    /// A copy of the idle kernel and its files, if the backend has a way of its own to make one.
    /// With `skip`, variables that cannot be copied are left out.
    async fn fork(&mut self, _skip: bool) -> Result<Option<Executor>, SandboxError> {
        Ok(None)
    }

    /// A handle that starts more kernels on the same files, during a step too.
    fn siblings(&self) -> Option<Arc<dyn Siblings>> {
        None
    }

    /// Stops the kernel and removes the workspace. Called once.
    async fn cleanup(&mut self) -> Result<(), SandboxError>;
}

/// Any backend.
pub type Executor = Box<dyn RemotePythonExecutor>;

/// Starts kernels that share a sandbox's files, and nothing else.
#[async_trait]
pub trait Siblings: Send + Sync {
    /// A new kernel. Cleaning it up leaves the files alone.
    async fn start(&self) -> Result<Executor, SandboxError>;
}

/// Measures a kernel from outside.
#[async_trait]
pub trait Meter: Send + Sync {
    /// What it uses now.
    async fn read(&self) -> std::io::Result<Usage>;
}

/// A reading of a [`Meter`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    /// Bytes of memory.
    pub memory: u64,
    /// Processor time since it started.
    pub cpu: Duration,
}

/// Why a kernel cannot go on until it is [recovered](RemotePythonExecutor::recover).
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Fault {
    /// It was stopped by [`interrupt`](RemotePythonExecutor::interrupt).
    Interrupted,
    /// It went over the memory limit.
    OutOfMemory,
    /// It went over the workspace limit.
    WorkspaceFull,
    /// It overflowed its native stack.
    StackOverflow,
    /// It died, or broke the protocol, in the way that the text says.
    Crashed(String),
    /// The way to it failed, and not the code. The caller gets a [`SandboxError::Unavailable`].
    Unavailable {
        /// What is wrong.
        problem: String,
        /// What to try.
        advice: String,
    },
}

impl From<SandboxError> for Fault {
    fn from(error: SandboxError) -> Self {
        match error {
            SandboxError::Unavailable { problem, advice } => Self::Unavailable { problem, advice },
            error => Self::Unavailable { problem: error.to_string(), advice: "try again".into() },
        }
    }
}
