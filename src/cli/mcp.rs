//! `pinfold mcp`: one sandbox as a tool, for a client of the Model Context Protocol.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde_json::json;
use tokio::sync::Mutex;

use super::settings::Settings;
use super::{SUCCESS, terminal};
use crate::sandbox::truncate;
use crate::{CodeOutput, Config, Display, Error, Result, Sandbox, SandboxBuilder, Value};

const TOOL: &str = "run_python";

struct Server {
    config: Config,
    /// Started by the first call, since a client gives a server little time to answer its greeting.
    sandbox: Arc<Mutex<Option<Sandbox>>>,
}

pub(super) async fn serve(settings: &Settings) -> Result<u8> {
    let (config, sandbox) = (settings.load()?, Arc::default());
    config.validate()?;
    let server = Server { config, sandbox: Arc::clone(&sandbox) };
    let service =
        Box::pin(server.serve(rmcp::transport::stdio())).await.map_err(std::io::Error::other)?;
    service.waiting().await.map_err(std::io::Error::from)?;
    // A step that is still running has the sandbox, and drops it with the runtime.
    let sandbox = sandbox.try_lock().ok().and_then(|mut sandbox| sandbox.take());
    if let Some(mut sandbox) = sandbox {
        sandbox.cleanup().await?;
    }
    Ok(SUCCESS)
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("pinfold", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let schema = json!({
            "type": "object",
            "properties": {"code": {"type": "string", "description": "The Python code to run."}},
            "required": ["code"],
        });
        Ok(ListToolsResult::with_all_items(vec![Tool::new(
            TOOL,
            self.description(),
            rmcp::model::object(schema),
        )]))
    }

    async fn call_tool(
        &self,
        call: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let code = call.arguments.as_ref().and_then(|arguments| arguments.get("code")?.as_str());
        let Some(code) = code.filter(|_| call.name == TOOL) else {
            return Err(ErrorData::invalid_params(
                format!("the one tool is `{TOOL}`, and takes the string `code`"),
                None,
            ));
        };
        let mut sandbox = self.sandbox.lock().await;
        let outcome = context.ct.run_until_cancelled(self.run(&mut sandbox, code)).await;
        if let (None, Some(sandbox)) = (&outcome, &mut *sandbox) {
            sandbox.settle().await.ok();
        }
        Ok(self
            .report(outcome.ok_or_else(|| ErrorData::internal_error("it was cancelled", None))?)
            .into())
    }
}

impl Server {
    async fn run(&self, slot: &mut Option<Sandbox>, code: &str) -> Result<CodeOutput> {
        let sandbox = match slot {
            Some(sandbox) => sandbox,
            None => slot.insert(SandboxBuilder::new(self.config.clone()).start().await?),
        };
        let step = sandbox.run(code).await?;
        sandbox.make_readable(step, &terminal::LACKING).await
    }

    fn description(&self) -> String {
        let Config { packages, network, timeout, .. } = &self.config;
        let packages = if packages.is_empty() { "none".into() } else { packages.join(", ") };
        format!(
            "Runs Python in a sandbox. Variables, imports and files persist from call to call. \
             Returns what the code printed, the value of its last expression, and any figures. \
             Packages besides the standard library: {packages}. It has {}network access.{}",
            if *network { "" } else { "no " },
            timeout
                .filter(|&seconds| seconds < f64::MAX)
                .map(|seconds| format!(" A call may run for {seconds} seconds."))
                .unwrap_or_default(),
        )
    }

    fn report(&self, outcome: Result<CodeOutput>) -> CallToolResult {
        let (logs, stderr, mut displays, last) = match outcome {
            Ok(step) => (step.logs, step.stderr, step.displays, Ok(step.output)),
            Err(Error::Interpreter(error)) => {
                let text = format!("{}\n{}", error.traceback, error.message);
                (error.logs, error.stderr, error.displays, Err(text))
            }
            Err(error) => (String::new(), String::new(), Vec::new(), Err(error.to_string())),
        };
        let image = last.as_ref().ok().and_then(terminal::as_image);
        let last_text = match &last {
            Ok(Value::None) => String::new(),
            Ok(_) if image.is_some() => String::new(),
            Ok(value) => truncate(&value.repr(), self.config.max_log_chars),
            Err(text) => text.clone(),
        };
        displays.extend(image);
        let shown = |Display { mime, data, text }: Display| match &*mime {
            "image/png" | "image/jpeg" => ContentBlock::image(BASE64_STANDARD.encode(data), mime),
            _ => ContentBlock::text(text),
        };
        let text = |text: String| {
            (!text.trim().is_empty()).then(|| ContentBlock::text(text.trim_matches('\n')))
        };
        let stderr = if stderr.is_empty() { stderr } else { format!("stderr:\n{stderr}") };
        let printed = [logs, stderr].into_iter().filter_map(text);
        let mut content: Vec<_> =
            printed.chain(displays.into_iter().map(shown)).chain(text(last_text)).collect();
        if content.is_empty() {
            content.push(ContentBlock::text("(no output)"));
        }
        if last.is_ok() { CallToolResult::success(content) } else { CallToolResult::error(content) }
    }
}
