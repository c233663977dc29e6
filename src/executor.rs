//! What a backend must do.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use crate::{Frame, PackageTarget, SandboxError, State, Workspace};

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

    /// The interpreter to install packages for, if this backend takes any.
    fn package_target(&self) -> Option<PackageTarget> {
        None
    }

    /// Lets the kernel read a folder of packages on the host. Returns its path for the kernel.
    async fn share_packages(&mut self, folder: &Path) -> Result<String, SandboxError> {
        Ok(folder.to_string_lossy().into_owned())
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

    /// Stops the kernel and removes the workspace. Called once.
    async fn cleanup(&mut self) -> Result<(), SandboxError>;
}

/// Why a kernel cannot go on until it is [recovered](RemotePythonExecutor::recover).
#[derive(Debug, Clone, PartialEq, Eq)]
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
}
