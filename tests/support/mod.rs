//! What the integration tests share.

#![allow(dead_code, reason = "each test binary uses a part of this")]

pub(crate) mod daemon;

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use pinfold::{
    Backend, CodeOutput, Config, Error, InterpreterError, Sandbox, SandboxBuilder, Tool, ToolError,
    Value,
};

use self::daemon::Daemon;

pub(crate) const BACKENDS: &[Backend] =
    &[Backend::Wasm, Backend::Local, Backend::Docker, Backend::Sandboxd, Backend::E2b];

/// Names a server with E2B's API for the `e2b` tests to use, instead of a `sandboxd` of their own.
const E2B_SERVER: &str = "PINFOLD_TEST_E2B_URL";

static WASM_DAEMON: LazyLock<Daemon> = LazyLock::new(|| Daemon::start(""));
/// It stands in for E2B, with a container for each sandbox.
static DOCKER_DAEMON: LazyLock<Daemon> = LazyLock::new(|| {
    let image = base_image().expect("check `is_available` first");
    let template =
        format!("backend = 'docker'\nallow_subprocess = true\ndocker.base_image = '{image}'");
    Daemon::start(&format!("[templates.base]\n{template}"))
});

/// Whether a test can run on this backend. If not, it says so past the harness's capture.
pub(crate) fn is_available(backend: Backend) -> bool {
    let available = !matches!(backend, Backend::Docker | Backend::E2b) || base_image().is_some();
    if !available {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "CI needs a Docker engine");
        std::io::stderr().write_all(b"SKIPPED: there is no Docker engine\n").unwrap();
    }
    available
}

/// The tests' daemon serves Wasm.
pub(crate) fn rolls_back(backend: Backend) -> bool {
    matches!(backend, Backend::Wasm | Backend::Sandboxd)
}

pub(crate) fn base_image() -> Option<&'static str> {
    static IMAGE: LazyLock<Option<String>> = LazyLock::new(|| {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/test-image");
        let output = Command::new(script).stderr(Stdio::inherit()).output().unwrap();
        assert!(output.status.success(), "could not make a base image");
        Some(String::from_utf8(output.stdout).unwrap().trim().to_owned())
            .filter(|name| !name.is_empty())
    });
    IMAGE.as_deref()
}

/// A folder that a container's user can use, too.
pub(crate) fn open_folder() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
    folder
}

/// A sandbox with the tools that the cases use. It ignores the environment's settings.
pub(crate) fn builder(backend: Backend) -> SandboxBuilder {
    let mut config = Config::default();
    config.backend = backend;
    match backend {
        Backend::Docker => {
            config.docker.base_image = base_image().expect("check `is_available` first").into();
        }
        Backend::Sandboxd => daemon::point_at(&mut config, &WASM_DAEMON.url),
        Backend::E2b => {
            let url = std::env::var(E2B_SERVER).unwrap_or_else(|_| DOCKER_DAEMON.url.clone());
            daemon::point_at(&mut config, &url);
        }
        _ => {}
    }
    let add = Tool::new(|call| match call.bind(&["a", "b"])? {
        [Value::Int(a), Value::Int(b)] => Ok((a + b).into()),
        [Value::Float(a), Value::Float(b)] => Ok((a + b).into()),
        [Value::Str(a), Value::Str(b)] => Ok((a + &b).into()),
        _ => Err(ToolError::new("TypeError", "unsupported operand types")),
    });
    let echo = Tool::new(|call| call.bind(&["value"]).map(|[value]| value));
    let fail = Tool::new(|call| Err(ToolError::new("ValueError", &call.bind(&["message"])?[0])));
    SandboxBuilder::new(config).tool("add", add).tool("echo", echo).tool("fail", fail)
}

pub(crate) async fn start(backend: Backend) -> Sandbox {
    builder(backend).start().await.unwrap()
}

/// The `repr` of a step's value.
pub(crate) async fn eval(sandbox: &mut Sandbox, code: &str) -> String {
    match sandbox.run(code).await {
        Ok(step) => step.output.repr(),
        Err(error) => panic!("{code}\nfailed: {error}"),
    }
}

#[track_caller]
pub(crate) fn failure(outcome: pinfold::Result<CodeOutput>) -> InterpreterError {
    match outcome {
        Err(Error::Interpreter(error)) => *error,
        other => panic!("expected the code to fail, but got {other:?}"),
    }
}

/// Runs a future on a thread with a 256 KiB stack, which no sandbox may overflow.
pub(crate) fn on_small_stack<F: Future<Output = ()>>(test: impl FnOnce() -> F + Send + 'static) {
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(Box::pin(test()));
    };
    let thread = std::thread::Builder::new().stack_size(256 << 10).spawn(run).unwrap();
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

/// Declares tests that run once on each backend.
#[allow(unused_macros, reason = "each test binary uses a part of this")]
macro_rules! on_every_backend {
    ($($test:ident),+ $(,)?) => {
        support::on_every_backend!(@ wasm Wasm $($test)+);
        support::on_every_backend!(@ local Local $($test)+);
        support::on_every_backend!(@ docker Docker $($test)+);
        support::on_every_backend!(@ sandboxd Sandboxd $($test)+);
        support::on_every_backend!(@ e2b E2b $($test)+);
    };
    (@ $module:ident $backend:ident $($test:ident)+) => {
        mod $module {$(
            #[tokio::test]
            async fn $test() {
                if crate::support::is_available(pinfold::Backend::$backend) {
                    super::$test(pinfold::Backend::$backend).await;
                }
            }
        )+}
    };
}
#[allow(unused_imports, reason = "each test binary uses a part of this")]
pub(crate) use on_every_backend;
