//! Runs the Python that a model writes, one step at a time, in a sandbox that keeps its variables,
//! calls back to your tools and ends on `final_answer`.
//!
//! ```
//! use pinfold::{Sandbox, Tool, Value};
//!
//! # #[tokio::main] async fn main() -> pinfold::Result<()> {
//! let add = Tool::new(|call| {
//!     let (a, b): (i64, i64) = call.parse(&["a", "b"])?;
//!     Ok((a + b).into())
//! });
//! let mut sandbox = Sandbox::builder().tool("add", add).start().await?;
//!
//! sandbox.run("total = add(40, 2)").await?;
//! let step = sandbox.run("print('done'); final_answer(total)").await?;
//! assert_eq!((step.output, step.is_final_answer), (Value::Int(42), true));
//! assert_eq!(step.logs, "done\n");
//! # Ok(()) }
//! ```

#![cfg_attr(
    not(all(
        feature = "daemon",
        feature = "docker",
        feature = "local",
        feature = "wasm",
        target_os = "linux"
    )),
    allow(dead_code, unused_imports, reason = "backends share code, and each uses a part of it")
)]

mod backend;
#[cfg(feature = "cli")]
pub mod cli;
mod config;
#[cfg(feature = "daemon")]
pub mod daemon;
mod error;
mod executor;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing;
mod guard;
mod history;
mod output;
mod packages;
mod per_process;
mod protocol;
mod sandbox;
mod saved;
mod setup;
mod step;
mod tool;
mod value;
mod workspace;

// For implementing the traits.
pub use {async_trait::async_trait, bytes::Bytes};

pub use crate::config::{
    ApiKey, Backend, Config, Dialect, DockerConfig, E2bConfig, LocalConfig, Mount, Overrides,
    Pattern, Rule, SandboxdConfig, Severity,
};
pub use crate::error::{Error, ErrorKind, InterpreterError, Result, SandboxError, State};
pub use crate::executor::{Executor, Fault, Meter, RemotePythonExecutor, Siblings, Usage};
pub use crate::guard::{Guard, Proposal, Verdict};
pub use crate::history::{
    CallOutcome, CallRecord, Detail, History, StepError, StepOutcome, StepRecord,
};
pub use crate::output::{CodeOutput, Display, Output};
pub use crate::packages::PackageTarget;
pub use crate::protocol::{Frame, FrameKind};
pub use crate::sandbox::{Canceller, Sandbox, SandboxBuilder, Unsaveable};
pub use crate::saved::Saved;
pub use crate::setup::sources::KERNEL_SOURCES;
pub use crate::tool::{Tool, ToolCall, ToolError, ToolResult};
pub use crate::value::{MAX_DEPTH, Object, Value, ValueError};
pub use crate::workspace::{FileInfo, FileKind, Workspace};
// For the Python binding.
#[doc(hidden)]
pub use crate::{
    packages::well_known_distribution, per_process::PerProcess, setup::python::prefer_python,
    value::with_stack_for_nesting,
};
