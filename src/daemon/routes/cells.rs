//! `/execute`: runs a notebook's cell, and streams what happens as lines of JSON.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::Response;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value as Json, json};
use tokio::sync::Notify;

use super::super::Daemon;
use super::super::error::{ApiError, Reply};
use super::super::hosted::Hosted;
use super::super::kernel::Kernel;
use super::super::outbox::Outbox;
use super::admit::Running;
use super::{App, body, contexts};
use crate::step::notebook::Cell;
use crate::{Display, Error, Output, Value, config};

/// Text waits this long for more, so that a `print` or a quick cell's output is one piece.
const GATHERING: Duration = Duration::from_millis(2);
/// One `print` is several writes, so the rest of a line is worth waiting longer for.
const GATHERINGS_FOR_A_LINE: usize = 50;
const MAX_GATHERED: usize = 64 << 10;
const FORMATS: [&str; 11] = [
    "text",
    "html",
    "markdown",
    "svg",
    "png",
    "jpeg",
    "pdf",
    "latex",
    "json",
    "javascript",
    "data",
];

#[derive(Deserialize)]
struct Execute {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
}

/// A cell's stream.
struct Lines {
    outbox: Outbox,
    /// The name of a stream, and text for it that has not been sent.
    gathered: Mutex<(&'static str, String)>,
    has_text: Notify,
}

pub(super) async fn execute(State(daemon): App, Running(hosted): Running, body: Bytes) -> Reply {
    let request: Execute = body::json(&body)?;
    if request.context_id.is_some() && request.language.is_some() {
        return Err(ApiError::invalid("give `context_id` or `language`, not both"));
    } else if request.code.len() > config::bytes(hosted.config.max_source_mb) {
        let message =
            format!("the code is longer than the limit of {} MiB", hosted.config.max_source_mb);
        return Err(ApiError::new(axum::http::StatusCode::PAYLOAD_TOO_LARGE, &message));
    }
    contexts::check_language(request.language.as_deref())?;
    config::check_env(request.env_vars.iter().flatten())?;
    let kernel = contexts::find(&hosted, request.context_id.as_deref())?;
    let admission = (hosted.tenant.running_steps.take(1)?, hosted.admit_step().await?);

    let (outbox, stream) = Outbox::new(Bytes::from_static(b"{\"type\":\"keepalive\"}\n"));
    let lines = Lines { outbox, gathered: Mutex::default(), has_text: Notify::new() };
    drop(Arc::clone(&hosted.tenant).spawn(async move {
        if let Err(error) = run(&daemon, &hosted, &kernel, request, &lines).await {
            lines.error("SandboxError", &error.message, "");
        }
        // The client may send its next cell as soon as it sees the end.
        drop(admission);
        lines.send(&json!({"type": "end_of_execution"}));
    }));
    Ok(Response::new(stream))
}

async fn run(
    daemon: &Daemon,
    hosted: &Hosted,
    kernel: &Arc<Kernel>,
    request: Execute,
    lines: &Lines,
) -> Reply<()> {
    let patience = daemon.settings.request_timeout();
    let read = Cell::read(&request.code);
    let Ok(cell) = read.inspect_err(|problem| lines.error("UsageError", problem, "")) else {
        return Ok(());
    };
    if !cell.requirements.is_empty() {
        match hosted.install(&cell.requirements).await {
            Ok(()) => lines.text("stdout", &format!("Installed {}\n", cell.requirements.join(" "))),
            Err(error) => {
                lines.error("InstallError", &error.message, "");
                return Ok(());
            }
        }
    }
    let Some(turn) = lines.outbox.pace(patience, kernel.turn()).await else { return Ok(()) };
    let mut turn = turn?;
    hosted.prepare(&mut turn, &[]).await?;
    lines.send(
        &json!({"type": "number_of_executions", "execution_count": turn.sandbox.steps() + 1}),
    );

    let (stop, env, _running) =
        (turn.stop.clone(), request.env_vars.unwrap_or_default(), daemon.metrics.step());
    let mut on_output = |output: Output<'_>| match output {
        Output::Stdout(text) => lines.text("stdout", text),
        Output::Stderr(text) => lines.text("stderr", text),
        Output::Display(display) => lines.send(&shown(display)),
    };
    let step = async {
        tokio::select! {
            biased;
            result = turn.sandbox.run_cell(&cell.code, &env, &mut on_output) => Some(result),
            () = lines.keep_flushing() => None,
        }
    };
    let result = stop
        .run_until_cancelled(lines.outbox.pace(patience, Box::pin(step)))
        .await
        .flatten()
        .flatten();
    match result {
        Some(Ok(step)) if cell.quiet || step.output == Value::None => {}
        Some(Ok(step)) => lines.result(&step.output),
        Some(Err(Error::Interpreter(error))) => {
            let traceback =
                if error.traceback.is_empty() { &error.message } else { &error.traceback };
            lines.error(
                &error.type_name,
                error.value.as_ref().unwrap_or(&error.message),
                traceback,
            );
        }
        Some(Err(error)) => return Err(error.into()),
        // Its client has gone, or the daemon has stopped it.
        None => {
            turn.sandbox.settle().await?;
            return Err(hosted.stopped());
        }
    }
    Ok(())
}

impl Lines {
    fn text(&self, stream: &'static str, text: &str) {
        let is_due = {
            let gathered = self.gathered.lock();
            gathered.0 != stream || gathered.1.len() > MAX_GATHERED
        };
        if is_due {
            self.flush();
        }
        let mut gathered = self.gathered.lock();
        gathered.0 = stream;
        gathered.1 += text;
        self.has_text.notify_one();
    }

    /// Never ends.
    async fn keep_flushing(&self) {
        loop {
            self.has_text.notified().await;
            for _ in 0..GATHERINGS_FOR_A_LINE {
                tokio::time::sleep(GATHERING).await;
                if self.gathered.lock().1.chars().next_back().is_none_or(|last| last == '\n') {
                    break;
                }
            }
            self.flush();
        }
    }

    fn flush(&self) {
        let (stream, text) = std::mem::take(&mut *self.gathered.lock());
        if !text.is_empty() {
            self.push(
                json!({"type": stream, "text": text, "timestamp": chrono::Utc::now()}).to_string(),
            );
        }
    }

    fn send(&self, line: &Json) {
        self.flush();
        self.push(line.to_string());
    }

    fn error(&self, name: &str, value: &str, traceback: &str) {
        self.send(&json!({"type": "error", "name": name, "value": value, "traceback": traceback}));
    }

    /// `formats` is the kernel's dict. It is written by `to_json`, which keeps long integers whole.
    fn result(&self, formats: &Value) {
        let known = FORMATS.into_iter().filter_map(|name| Some((name, formats.get(name)?.clone())));
        let fields = [
            ("type", "result".into()),
            ("is_main_result", true.into()),
            ("extra", Value::Dict(Vec::new())),
        ];
        let described = formats.as_object().map(|_| ("text", formats.to_string().into()));
        self.flush();
        self.push(Value::dict(fields.into_iter().chain(known).chain(described)).to_json());
    }

    fn push(&self, mut line: String) {
        // The SDK splits lines at these too, and JSON may leave them as they are.
        for (raw, escaped) in
            [('\u{85}', "\\u0085"), ('\u{2028}', "\\u2028"), ('\u{2029}', "\\u2029")]
        {
            if line.contains(raw) {
                line = line.replace(raw, escaped);
            }
        }
        self.outbox.push(line + "\n");
    }
}

fn shown(Display { mime, data, text }: &Display) -> Json {
    let mut line = json!({"type": "result", "is_main_result": false, "extra": {}, "text": text});
    match mime.split(['/', '+']).nth(1) {
        Some(format @ ("png" | "jpeg")) => line[format] = BASE64_STANDARD.encode(data).into(),
        Some(format @ ("svg" | "html" | "markdown")) => {
            line[format] = String::from_utf8_lossy(data).into();
        }
        _ => {}
    }
    line
}
