//! `envd`'s calls on processes, which are the SDK's `commands`.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::HeaderMap;
use axum::response::IntoResponse;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value as JsonValue, json};

use super::super::Daemon;
use super::super::command::{Command, Event, Program};
use super::super::error::{ApiError, Reply};
use super::super::hosted::Hosted;
use super::super::outbox::Outbox;
use super::admit::Running;
use super::{App, body, connect};

const SIGKILL: i32 = 9;
const SIGTERM: i32 = 15;
/// A listener that falls this far behind is cut off. Only the first one holds a command up.
const MAX_BACKLOG: usize = 64 << 20;

#[derive(Deserialize)]
struct Start {
    process: Program,
    tag: Option<String>,
    stdin: Option<bool>,
    pty: Option<JsonValue>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct About {
    process: Selector,
    input: JsonValue,
    signal: String,
}

#[derive(Default, Deserialize)]
struct Selector {
    pid: Option<u32>,
    tag: Option<String>,
}

pub(super) async fn call(
    State(daemon): App,
    Running(hosted): Running,
    Path(method): Path<String>,
    headers: HeaderMap,
    body: Bytes,
) -> Reply {
    match &*method {
        "Start" => {
            return start(daemon, hosted, &headers, body::json(&connect::sole_message(body)?)?)
                .await;
        }
        "Connect" => {
            let (pid, command) =
                find(&hosted, &body::json::<About>(&connect::sole_message(body)?)?.process)?;
            return Ok(connect::stream(listen(&command, Some(pid)).1));
        }
        "List" => {
            let describe = |(pid, command): (_, &Arc<Command>)| json!({"pid": pid, "config": command.program, "tag": command.tag});
            let processes: Vec<_> = hosted.commands.lock().iter().map(describe).collect();
            return Ok(Json(json!({ "processes": processes })).into_response());
        }
        "SendSignal" | "SendInput" | "CloseStdin" => {}
        _ => return Err(ApiError::unsupported(format_args!("process.Process/{method:.50}"))),
    }
    let About { process, input, signal } = body::json(&body)?;
    let (_, command) = find(&hosted, &process)?;
    if method == "SendSignal" {
        command.signals.try_send(if signal == "SIGNAL_SIGTERM" { SIGTERM } else { SIGKILL }).ok();
    } else {
        let data = BASE64_STANDARD
            .decode(input["stdin"].as_str().unwrap_or_default())
            .map_err(ApiError::invalid)?;
        let queue = command
            .input
            .as_ref()
            .ok_or_else(|| ApiError::invalid("the command was started without stdin"))?;
        let sent = queue.send((method == "SendInput").then(|| data.into())).await;
        sent.map_err(|_| ApiError::not_found("The process"))?;
    }
    Ok(Json(json!({})).into_response())
}

async fn start(
    daemon: Arc<Daemon>,
    hosted: Arc<Hosted>,
    headers: &HeaderMap,
    asked: Start,
) -> Reply {
    if !hosted.config.allow_subprocess {
        return Err(ApiError::unsupported(
            "running a command on a template without `allow_subprocess`",
        ));
    } else if asked.pty.is_some() {
        return Err(ApiError::unsupported("a terminal"));
    }
    let limit = headers
        .get("connect-timeout-ms")
        .and_then(|limit| limit.to_str().ok()?.parse::<u32>().ok());
    let (tenant, share) = (Arc::clone(&hosted.tenant), hosted.tenant.running_steps.take(1)?);
    // A command may run for ever, so it does not keep its sandbox from being saved.
    let pass = hosted.admit_call().await?;
    let prepare = Command::prepare(hosted, asked.process, asked.tag, asked.stdin.unwrap_or(true));
    let (command, run) = tenant.spawn(async move { (prepare.await, pass).0 }).await??;

    let (outbox, stream) = listen(&command, None);
    drop(tenant.spawn(async move {
        let (mut run, _share) = (std::pin::pin!(run), share);
        let to_its_end = async {
            // A command outlives the stream that started it.
            let is_done = outbox.pace(daemon.settings.request_timeout(), &mut run).await.is_some();
            drop(outbox);
            if !is_done {
                run.await;
            }
        };
        let kill_when_late = async {
            if let Some(limit) = limit.filter(|&limit| limit > 0) {
                tokio::time::sleep(Duration::from_millis(limit.into())).await;
                command.signals.send(SIGKILL).await.ok();
            }
            std::future::pending::<()>().await;
        };
        tokio::select! { () = to_its_end => {}, () = kill_when_late => {} }
    }));
    Ok(connect::stream(stream))
}

/// A stream of a command's events from now on. `started` is its id, if it is running already.
fn listen(command: &Command, started: Option<u32>) -> (Outbox, Body) {
    let (outbox, stream) = Outbox::new(connect::message(&json!({"event": {"keepalive": {}}})));
    let own = outbox.clone();
    let listener = move |event: &Event<'_>| own.push(encode(event)) && own.backlog() < MAX_BACKLOG;
    started.map(|pid| listener(&Event::Started(pid)));
    command.listeners.lock().push(Box::new(listener));
    (outbox, stream)
}

fn encode(event: &Event<'_>) -> Bytes {
    let message = |event| connect::message(&json!({ "event": event }));
    match *event {
        Event::Started(pid) => message(json!({"start": {"pid": pid}})),
        Event::Stdout(text) => message(json!({"data": {"stdout": BASE64_STANDARD.encode(text)}})),
        Event::Stderr(text) => message(json!({"data": {"stderr": BASE64_STANDARD.encode(text)}})),
        Event::Ended(Err(error)) => connect::end(Some(error)),
        Event::Ended(&Ok(status)) => {
            let words = if status < 0 {
                format!("signal {}", status.unsigned_abs())
            } else {
                format!("exit status {status}")
            };
            let mut end =
                json!({"exitCode": status.clamp(-1, 255), "exited": status >= 0, "status": words});
            if status != 0 {
                end["error"] = words.into();
            }
            [message(json!({ "end": end })), connect::end(None)].concat().into()
        }
    }
}

fn find(hosted: &Hosted, Selector { pid, tag }: &Selector) -> Reply<(u32, Arc<Command>)> {
    let commands = hosted.commands.lock();
    let found = commands
        .iter()
        .find(|(each, command)| Some(**each) == *pid || (tag.is_some() && command.tag == *tag));
    found
        .map(|(pid, command)| (*pid, Arc::clone(command)))
        .ok_or_else(|| ApiError::not_found("The process"))
}
