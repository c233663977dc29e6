//! One cell on E2B's code interpreter, and the messages in what it prints.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::BytesMut;
use futures_util::StreamExt;
use reqwest::{Method, RequestBuilder, Response};
use serde::Deserialize;
use serde_json::json;
use tokio::io::AsyncRead;
use tokio::time::{sleep, timeout};
use tokio_util::codec::{FramedRead, LinesCodec};

use super::super::INTERPRETER_PORT;
use super::super::http;
use super::super::lease::Address;
use crate::SandboxError;
use crate::backend::framing::{self, Message};

/// The server may join what a cell has printed into lines far longer than the cell's own.
const MAX_LINE: usize = 64 << 20;
/// What the server reports when it has lost its own kernel.
const SERVER_ERRORS: [&str; 3] = ["ExecutionAborted", "UnexpectedEndOfExecution", "WebSocketError"];
/// A cell that is sent sooner than this after a disconnect may be dropped without a word.
const AFTER_DISCONNECT: Duration = Duration::from_millis(400);
/// How long a step may wait for its turn. It is never sent again.
const ACCEPT_TIMEOUT: Duration = Duration::from_mins(1);
/// For a cell of our own, which may be unpacking large packages.
const RUN_TIMEOUT: Duration = Duration::from_mins(5);

pub(super) struct Execution {
    lines: FramedRead<Box<dyn AsyncRead + Send + Unpin>, LinesCodec>,
    /// Printed, and not decoded yet.
    text: String,
    /// The number that the next printed line must start with.
    expected: u64,
    unread: BytesMut,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Line {
    NumberOfExecutions,
    Stdout {
        text: String,
    },
    Error {
        name: String,
        value: String,
    },
    EndOfExecution,
    #[serde(other)]
    Other,
}

impl Execution {
    /// Sends a cell once, and waits until it is running.
    pub(super) async fn start(address: &Address, code: &str) -> Result<Self, SandboxError> {
        let reply = address.api.once(request(address, code)).await?;
        timeout(ACCEPT_TIMEOUT, Self::accepted(reply)).await.unwrap_or_else(|_| Err(busy()))
    }

    /// Sends a cell until the server runs it.
    pub(super) async fn start_repeatable(
        address: &Address,
        code: &str,
        mut follows_disconnect: bool,
    ) -> Result<Self, SandboxError> {
        for seconds in [1, 2, 4, 8, 16, 30] {
            if std::mem::replace(&mut follows_disconnect, true) {
                sleep(AFTER_DISCONNECT).await;
            }
            let reply = address.api.retrying(|| request(address, code)).await?;
            if let Ok(accepted) = timeout(Duration::from_secs(seconds), Self::accepted(reply)).await
            {
                return accepted;
            }
        }
        Err(busy())
    }

    async fn accepted(reply: Response) -> Result<Self, SandboxError> {
        let lines = FramedRead::new(
            Box::new(http::reader(reply)) as _,
            LinesCodec::new_with_max_length(MAX_LINE),
        );
        let mut execution =
            Self { lines, text: String::new(), expected: 0, unread: BytesMut::new() };
        loop {
            match execution.next_line().await? {
                Line::NumberOfExecutions => return Ok(execution),
                Line::EndOfExecution => return Err(broken("it ended before it started")),
                _ => {}
            }
        }
    }

    /// All that it prints, which is little.
    pub(super) async fn printed(mut self) -> Result<String, SandboxError> {
        let all = async {
            while self.read_more().await? {}
            Ok(())
        };
        timeout(RUN_TIMEOUT, all).await.unwrap_or_else(|_| Err(busy())).map(|()| self.text)
    }

    /// `None` at the end of the cell. Dropping the future loses nothing.
    pub(super) async fn next_message(
        &mut self,
        max_body: usize,
    ) -> Result<Option<Message>, SandboxError> {
        loop {
            if let Some(message) = framing::parse(&mut self.unread, max_body)? {
                return Ok(Some(message));
            } else if !self.read_more().await? {
                return Ok(None);
            }
            let complete = self.text.rfind('\n').map_or(0, |end| end + 1);
            for line in self.text.drain(..complete).as_str().lines() {
                let numbered =
                    line.split_once(' ').filter(|(number, _)| number.parse() == Ok(self.expected));
                let bytes = numbered.and_then(|(_, data)| BASE64_STANDARD.decode(data).ok());
                self.unread.extend(
                    bytes.ok_or_else(|| broken("the server dropped a part of its output"))?,
                );
                self.expected += 1;
            }
        }
    }

    /// Returns `false` at the end of the cell.
    async fn read_more(&mut self) -> Result<bool, SandboxError> {
        loop {
            match self.next_line().await? {
                Line::Stdout { text } if self.text.len() + text.len() <= MAX_LINE => {
                    self.text += &text;
                    return Ok(true);
                }
                Line::Stdout { .. } => return Err(broken("it printed a line that is too long")),
                Line::EndOfExecution => return Ok(false),
                _ => {}
            }
        }
    }

    async fn next_line(&mut self) -> Result<Line, SandboxError> {
        let line =
            self.lines.next().await.ok_or_else(|| broken("its stream was cut before its end"))?;
        let line = line.map_err(|error| broken(&format!("its stream was cut: {error}")))?;
        match serde_json::from_str(&line)
            .map_err(|_| broken("it sent a line that makes no sense"))?
        {
            Line::Error { name, .. } if name == "ContextRestarting" => {
                Err(broken("its context was restarted"))
            }
            Line::Error { name, .. } if SERVER_ERRORS.contains(&&*name) => Err(broken(&name)),
            Line::Error { name, value } => Err(SandboxError::unavailable(
                format!("Pinfold's cell failed in the E2B sandbox: {name:.100}: {value:.1000}"),
                "the template needs Python 3.11 or newer, and must allow processes",
            )),
            line => Ok(line),
        }
    }
}

fn request(address: &Address, code: &str) -> RequestBuilder {
    // An empty cell is never counted, so it would never look accepted.
    let code = if code.is_empty() { "pass" } else { code };
    address.request(INTERPRETER_PORT, Method::POST, "/execute").json(&json!({ "code": code }))
}

fn busy() -> SandboxError {
    SandboxError::unavailable(
        "the E2B sandbox's interpreter did not run the cell in time",
        "stop any other cell that is running in it",
    )
}

fn broken(how: &str) -> SandboxError {
    SandboxError::unavailable(
        format!("the E2B sandbox broke off the request ({how}), which may have run in part"),
        "it was not sent again; the next one finds the variables if the sandbox lives",
    )
}
