//! A client's end of sandboxd's websocket.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, SinkExt, StreamExt};
use reqwest::{Method, Upgraded};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::Role;
use tokio_tungstenite::tungstenite::{Error, Message};

use super::http;
use super::lease::Address;
use super::link::{self, Control, Joined, Joiner, Notice, Terms};
use crate::{Frame, SandboxError};

/// How long the daemon may take to greet, or to stop a request.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);

/// Dropping one of its futures loses nothing: what is queued goes out with the next.
pub(super) struct Socket {
    stream: WebSocketStream<Upgraded>,
    unsent: VecDeque<Message>,
    joiner: Joiner,
}

pub(super) enum Event {
    Frame(Frame),
    Notice(Notice),
}

impl Socket {
    pub(super) async fn connect(
        address: &Address,
        max_body: usize,
    ) -> Result<(Self, Terms), SandboxError> {
        let request = || {
            (address.request(super::INTERPRETER_PORT, Method::GET, link::PATH))
                .header("Connection", "Upgrade")
                .header("Upgrade", "websocket")
                .header("Sec-WebSocket-Version", 13)
                .header("Sec-WebSocket-Key", generate_key())
        };
        let failed = |cause: &str| {
            SandboxError::unavailable(
                format!("could not open sandboxd's websocket: {cause}"),
                "check `sandboxd.url`",
            )
        };
        let stream = address.api.retrying(request).await?.upgrade().await;
        let stream = stream.map_err(|error| failed(&http::explain(&error)))?;
        let stream =
            WebSocketStream::from_raw_socket(stream, Role::Client, Some(link::socket_limits()))
                .await;
        let mut socket = Self { stream, unsent: VecDeque::new(), joiner: Joiner::new(max_body) };
        match tokio::time::timeout(PATIENCE, socket.read()).await {
            Ok(Ok(Event::Notice(Notice::Hello(terms)))) => Ok((socket, terms)),
            Ok(Err(cause)) => Err(failed(&cause)),
            _ => Err(failed("it gave no greeting")),
        }
    }

    /// Whether the daemon has said or done something unasked, which it does only to close it.
    pub(super) fn is_closed(&mut self) -> bool {
        self.stream.next().now_or_never().is_some()
    }

    pub(super) fn queue_frame(&mut self, encoded: Bytes) {
        self.unsent.extend(link::pieces(encoded).map(Message::from));
    }

    pub(super) fn queue_control(&mut self, control: &Control) {
        self.unsent.push_back(control.to_string().into());
    }

    pub(super) async fn flush(&mut self) -> Result<(), String> {
        poll_fn(|context| self.poll_flush(context)).await.map_err(|error| http::explain(&error))
    }

    /// It sends what is queued meanwhile. If that fails, reading tells why.
    pub(super) async fn read(&mut self) -> Result<Event, String> {
        loop {
            let next = poll_fn(|context| {
                let _ = self.poll_flush(context);
                self.stream.poll_next_unpin(context)
            });
            let event = match next.await.transpose().map_err(|error| http::explain(&error))? {
                Some(Message::Binary(piece)) => match self.joiner.push(piece) {
                    Joined::Partly => continue,
                    Joined::Whole(frame) => link::decode_frame(frame).map(Event::Frame),
                    Joined::TooLarge => {
                        return Err("the daemon sent more than `max_value_mb`".into());
                    }
                },
                Some(Message::Text(text)) => serde_json::from_str(&text).ok().map(Event::Notice),
                Some(Message::Close(_)) | None => return Err("the daemon closed it".into()),
                Some(_) => continue,
            };
            return event.ok_or_else(|| "the daemon sent a message that makes no sense".into());
        }
    }

    fn poll_flush(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        loop {
            ready!(self.stream.poll_ready_unpin(context))?;
            let Some(message) = self.unsent.pop_front() else {
                return self.stream.poll_flush_unpin(context);
            };
            self.stream.start_send_unpin(message)?;
        }
    }
}
