//! A kernel in an E2B sandbox. `kernels/pinfold_e2b` is the other side.
//!
//! The kernel is a process of its own, under a supervisor. Each request is one cell, which passes
//! the supervisor's frames on as its output. Replies and interrupts go the other way as files.

mod execution;

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use serde_json::{Value as Json, json};

use self::execution::Execution;
use super::files::Files;
use super::lease::Lease;
use super::{Api, random_hex};
use crate::backend::framing::{self, crashed};
use crate::setup::sources::{HOST_SOURCES, KERNEL_SOURCES, Sources, sources};
use crate::setup::{self, archive, cache};
use crate::{
    Config, Fault, Frame, FrameKind, PackageTarget, RemotePythonExecutor, SandboxError, State,
    Value, Workspace, config, packages,
};

const SOURCES: [Sources; 3] = [
    KERNEL_SOURCES,
    HOST_SOURCES,
    sources!("kernels":
        "pinfold_e2b/__init__.py",
        "pinfold_e2b/cell.py",
        "pinfold_e2b/child.py",
        "pinfold_e2b/supervisor.py",
    ),
];

/// The kind of the supervisor's message that the kernel has died.
const DEATH: u8 = 128;
/// A larger request goes as a file: the server keeps each cell's code, and logs it.
const MAX_INLINE: usize = 32 << 10;
/// The supervisor kills a kernel a second after its interrupt. This leaves time for the network.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct E2bExecutor {
    lease: Lease,
    config: Config,
    /// Pinfold's own folder, with the mail. It is beside the workspace, in the user's home.
    own: Files,
    /// The absolute path of the kernel's sources.
    sources: String,
    target: Option<PackageTarget>,
    /// Names the kernel's process, while it is thought to live.
    kernel: Option<String>,
    request: Option<Request>,
    /// Whether a cell was left before its end, so that the server is not to be trusted with a step.
    is_unsettled: bool,
}

/// The request that is under way.
struct Request {
    id: String,
    /// How many files of mail it has had.
    letters: u32,
    /// `None` until the server has accepted its cell.
    execution: Option<Execution>,
    /// Held back until the cell has ended. Leaving a cell early would interrupt the next one.
    last: Option<Result<Frame, Fault>>,
    is_interrupted: bool,
}

impl E2bExecutor {
    pub(crate) async fn start(config: &Config) -> Result<Self, SandboxError> {
        super::refuse_mounts(config)?;
        let own = &config.e2b;
        let settings = json!({
            "templateID": own.template,
            "metadata": own.metadata,
            // Or whoever knows its id could run code in it.
            "network": {"allowPublicTraffic": false},
        });
        let (api, id) = (Api::e2b(own)?, own.sandbox_id.as_deref());
        let lease = Lease::take(api, id, own.lifetime, config.network, settings).await?;
        let mut executor = Self {
            own: Files { address: lease.address.clone(), root: ".pinfold".into(), limit: 0 },
            lease,
            config: config.clone(),
            sources: String::new(),
            target: None,
            kernel: None,
            request: None,
            is_unsettled: false,
        };
        match executor.install_kernel().await {
            Ok(()) => Ok(executor),
            Err(error) => {
                executor.cleanup().await.ok();
                Err(error)
            }
        }
    }

    async fn install_kernel(&mut self) -> Result<(), SandboxError> {
        let mut tar = tar::Builder::new(Vec::new());
        for (path, text) in SOURCES.into_iter().flatten() {
            archive::append(&mut tar, Path::new(path), text.as_bytes())?;
        }
        let name = format!("{:.12}", cache::digest_of(&SOURCES));
        let (folder, printed) = self.unpack(&name, &tar.into_inner()?, packages::PROBE).await?;
        (self.sources, self.target) = (folder, PackageTarget::probed(printed.trim()));
        self.prepare().await
    }

    /// Makes a folder of a tar archive, and then runs `code`. Returns the folder's path, and what
    /// the code printed.
    async fn unpack(
        &mut self,
        name: &str,
        tar: &[u8],
        code: &str,
    ) -> Result<(String, String), SandboxError> {
        const UNPACK: &str = "import os, tarfile
if not os.path.isdir(folder):
    with tarfile.open(folder + '.tgz') as tar:
        tar.extraction_filter = lambda member, _: member
        tar.extractall(folder + '.part')
    os.rename(folder + '.part', folder)
if os.path.exists(folder + '.tgz'):
    os.remove(folder + '.tgz')
";
        let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        packed.write_all(tar)?;
        let path = self.own.upload(&format!("{name}.tgz"), packed.finish()?.into()).await?;
        let folder = path.trim_end_matches(".tgz");
        let scope = Value::dict([("folder", folder)]).repr();
        let cell = format!("exec({}, {scope})", Value::from(format!("{UNPACK}{code}")).repr());
        let printed = self.run_repeatable(&cell).await?.printed().await?;
        self.is_unsettled = false;
        Ok((folder.into(), printed))
    }

    /// Starts a cell that does no harm if it runs twice.
    async fn run_repeatable(&mut self, cell: &str) -> Result<Execution, SandboxError> {
        let was_unsettled = std::mem::replace(&mut self.is_unsettled, true);
        Execution::start_repeatable(&self.lease.address, cell, was_unsettled).await
    }

    /// The cell that gives the supervisor an order.
    fn cell(&self, order: &Json) -> String {
        let script = Value::from(format!("{}/pinfold_e2b/cell.py", self.sources)).repr();
        let scope =
            [("__name__", "__main__"), ("SOURCES", &self.sources), ("ORDER", &order.to_string())];
        format!(
            "exec(__import__('pathlib').Path({script}).read_text(), {})",
            Value::dict(scope).repr()
        )
    }

    /// Has a kernel running and idle. Returns whether it is the one from before.
    async fn find_kernel(&mut self) -> Result<bool, SandboxError> {
        let memory = config::bytes(self.config.memory_mb);
        let order = json!({"do": "start", "memory": memory, "allow_subprocess": self.config.allow_subprocess});
        let printed = self.run_repeatable(&self.cell(&order)).await?.printed().await?;
        self.is_unsettled = false;
        Ok(self.kernel.replace(printed) == self.kernel)
    }

    async fn start_request(&mut self, message: Bytes) -> Result<(), SandboxError> {
        if self.is_unsettled {
            self.run_repeatable("").await?.printed().await?;
        }
        let id = random_hex(16);
        self.request = Some(Request {
            id: id.clone(),
            letters: 0,
            execution: None,
            last: None,
            is_interrupted: false,
        });
        let inline = if message.len() <= MAX_INLINE {
            BASE64_STANDARD.encode(message)
        } else {
            self.post(message).await?;
            String::new()
        };
        let cell = self.cell(&json!({"do": "request", "name": id, "inline": inline}));
        self.is_unsettled = true;
        let execution = Execution::start(&self.lease.address, &cell).await?;
        if let Some(request) = &mut self.request {
            request.execution = Some(execution);
        }
        Ok(())
    }

    async fn post(&mut self, message: Bytes) -> io::Result<()> {
        let Some(request) = &mut self.request else { return Ok(()) };
        request.letters += 1;
        self.own
            .upload(&format!("mail/{}.{}", request.id, request.letters), message)
            .await
            .map(drop)
    }

    fn files(&self, root: &str) -> Arc<dyn Workspace> {
        let limit = config::bytes(self.config.workspace_mb);
        Arc::new(Files { root: root.into(), limit, ..self.own.clone() })
    }
}

#[async_trait]
impl RemotePythonExecutor for E2bExecutor {
    fn name(&self) -> &'static str {
        "e2b"
    }

    fn id(&self) -> Option<&str> {
        Some(self.lease.id())
    }

    fn workspace(&self) -> Arc<dyn Workspace> {
        self.files("workspace")
    }

    fn temp_folder(&self) -> Option<Arc<dyn Workspace>> {
        Some(self.files(".pinfold/tmp"))
    }

    fn package_target(&self) -> Option<PackageTarget> {
        self.target.clone()
    }

    async fn share_packages(&mut self, folder: &Path) -> Result<String, SandboxError> {
        let (name, folder) = (format!("packages-{}", cache::digest_of(&folder)), folder.to_owned());
        let tar = setup::blocking(move || Ok(archive::of_folder(&folder)?)).await?;
        Ok(self.unpack(&name, &tar, "").await?.0)
    }

    async fn prepare(&mut self) -> Result<(), SandboxError> {
        if self.kernel.is_none() {
            self.find_kernel().await?;
        }
        Ok(())
    }

    async fn send(&mut self, Frame { kind, call, body }: Frame) -> Result<(), Fault> {
        let message =
            [framing::header(kind as u8, call, &body).map_err(crashed)?, body].concat().into();
        if kind == FrameKind::Request {
            Ok(self.start_request(message).await?)
        } else {
            Ok(self.post(message).await.map_err(SandboxError::from)?)
        }
    }

    async fn receive(&mut self) -> Result<Frame, Fault> {
        let Some(Request { execution: Some(execution), last, .. }) = &mut self.request else {
            return Err(Fault::Interrupted);
        };
        let end = loop {
            match execution.next_message(framing::max_body(&self.config)).await {
                Ok(Some(message)) if message.kind == DEATH => {
                    *last = Some(Err(framing::death(&message.body)));
                }
                Ok(Some(message)) => match message.into_frame() {
                    Ok(frame) if frame.kind.ends_request() => *last = Some(Ok(frame)),
                    frame => return frame,
                },
                Ok(None) => break Ok(()),
                Err(error) => break Err(error),
            }
        };
        let last = self.request.take().and_then(|request| request.last);
        self.is_unsettled = end.is_err() || last.is_none();
        self.kernel.take_if(|_| matches!(last, Some(Err(_))));
        match (last, end) {
            (Some(last), _) => last,
            (None, Err(error)) => Err(error.into()),
            (None, Ok(())) => Err(crashed("its supervisor ended")),
        }
    }

    fn interrupt(&mut self) {
        if let Some(request) = self.request.as_mut().filter(|request| !request.is_interrupted)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            request.is_interrupted = true;
            let (own, path) = (self.own.clone(), format!("mail/{}.stop", request.id));
            runtime.spawn(async move { own.upload(&path, Bytes::new()).await });
        }
    }

    async fn recover(&mut self) -> Result<State, SandboxError> {
        let drain = async { while self.request.is_some() && self.receive().await.is_ok() {} };
        tokio::time::timeout(DRAIN_TIMEOUT, drain).await.ok();
        // Closing a cell's connection stops its request too.
        self.request = None;
        let is_kept = self.kernel.is_some() && (!self.is_unsettled || self.find_kernel().await?);
        Ok(if is_kept { State::Kept } else { State::Lost })
    }

    async fn cleanup(&mut self) -> Result<(), SandboxError> {
        self.request = None;
        self.lease.end().await
    }
}
