//! A whole sandbox, whose kernel sends any frames at all in answer to any code.

#![no_main]

use std::collections::VecDeque;
use std::io::{self, ErrorKind::NotFound};
use std::sync::{Arc, LazyLock};

use async_trait::async_trait;
use pinfold::{
    Config, Detail, Fault, FileInfo, Frame, FrameKind, Guard, Pattern, RemotePythonExecutor, Rule,
    SandboxBuilder, SandboxError, Saved, State, Tool, Unsaveable, Verdict, Workspace,
};
use tokio::runtime::{Builder, Runtime};

/// Parts the code from the frames, and each frame from the next.
const SEPARATOR: u8 = 0xFF;

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().enable_time().build().unwrap());
static RULE: LazyLock<Rule> = LazyLock::new(|| {
    let mut rule = Rule::on("echo");
    rule.forbid = Pattern::new("no").ok();
    rule
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| RUNTIME.block_on(converse(data)));

async fn converse(data: &[u8]) {
    let mut parts = data.split(|&byte| byte == SEPARATOR);
    let code = String::from_utf8_lossy(parts.next().unwrap_or_default());
    let frames = parts.filter_map(|part| {
        let (&head, body) = part.split_first()?;
        let (kind, call) = (FrameKind::from_kernel(head & 7)?, (head >> 6).into());
        Some(Frame { kind, call, body: body.to_vec().into() })
    });
    let mut config = Config::default();
    (config.max_value_mb, config.max_output_mb, config.max_log_chars) = (1, 1, 20);
    let echo = Tool::new(|call| call.bind(&["value"]).map(|[value]| value));
    let builder = SandboxBuilder::new(config).tool("echo", echo).rule(RULE.clone());
    let builder = builder.guard(Guard::new(|_, _| Verdict::Allow));
    let Ok(mut sandbox) = builder.start_on(Scripted(frames.collect())).await else { return };

    sandbox.run(&code).await.ok();
    sandbox.get_variable("x").await.ok();
    if let Ok(saved) = sandbox.snapshot(Unsaveable::Skip).await {
        Saved::from_bytes(saved.to_bytes()).expect("what was saved should load");
    }
    assert!(!(sandbox.history().script() + &sandbox.history().to_json(Detail::Full)).is_empty());
}

struct Scripted(VecDeque<Frame>);

#[async_trait]
impl RemotePythonExecutor for Scripted {
    fn name(&self) -> &'static str {
        "scripted"
    }

    fn workspace(&self) -> Arc<dyn Workspace> {
        Arc::new(NoFiles)
    }

    async fn send(&mut self, _: Frame) -> Result<(), Fault> {
        Ok(())
    }

    async fn receive(&mut self) -> Result<Frame, Fault> {
        self.0.pop_front().ok_or(Fault::OutOfMemory)
    }

    fn interrupt(&mut self) {}

    async fn recover(&mut self) -> Result<State, SandboxError> {
        Ok(State::Lost)
    }

    async fn cleanup(&mut self) -> Result<(), SandboxError> {
        Ok(())
    }
}

struct NoFiles;

#[async_trait]
impl Workspace for NoFiles {
    async fn read_file(&self, _: &str) -> io::Result<Vec<u8>> {
        Err(NotFound.into())
    }

    async fn write_file(&self, _: &str, _: &[u8]) -> io::Result<()> {
        Err(NotFound.into())
    }

    async fn info(&self, _: &str) -> io::Result<FileInfo> {
        Err(NotFound.into())
    }

    async fn entries(&self, _: &str) -> io::Result<Vec<FileInfo>> {
        Ok(Vec::new())
    }

    async fn make_folder(&self, _: &str) -> io::Result<()> {
        Err(NotFound.into())
    }

    async fn rename(&self, _: &str, _: &str) -> io::Result<()> {
        Err(NotFound.into())
    }

    async fn remove(&self, _: &str) -> io::Result<()> {
        Err(NotFound.into())
    }
}
