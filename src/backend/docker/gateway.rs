//! One IPython kernel behind the Jupyter Kernel Gateway: its REST calls and its websocket.
//!
//! One cell hands the kernel over to `kernels/pinfold_ipython`. From then on, frames travel as
//! the buffers of messages on the stdin channel.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures_util::stream::SplitStream;
use futures_util::{SinkExt, StreamExt};
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use serde_json::{Value as Json, json};
use tokio::io::DuplexStream;
use tokio::sync::{OwnedSemaphorePermit, RwLock, Semaphore, mpsc};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message as WsMessage;

use super::relay::{Relay, gone};
use crate::Frame;
use crate::backend::framing::{self, Message};

/// Below the gateway's limit of 10 MiB for a message.
const CHUNK: usize = 4 << 20;
const MAX_UNSENT_FRAMES: usize = 256;
const MAX_REST_BODY: usize = 64 << 10;

/// A message, and its share of the memory that waiting messages may take.
type Arrival = (io::Result<Message>, Option<OwnedSemaphorePermit>);

pub(super) struct Kernel {
    id: String,
    /// Read by a task, so that frames which wait for a step do not hold up other connections.
    incoming: mpsc::UnboundedReceiver<Arrival>,
    /// Written by a task, so that a kernel that does not read cannot block a send.
    outgoing: mpsc::Sender<Bytes>,
    /// Each REST call in flight holds a read lock.
    calls: Arc<RwLock<()>>,
}

impl Kernel {
    pub(super) async fn start(
        relay: &Relay,
        pipes: u32,
        allow_subprocess: bool,
        max_body: usize,
    ) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Created {
            id: String,
        }
        let created = rest(relay.connect()?, Method::POST, "/api/kernels".into()).await?;
        let Created { id } = serde_json::from_slice(&created)?;
        let id = uuid::Uuid::try_parse(&id).map_err(io::Error::other)?.to_string();

        let url = format!("ws://localhost/api/kernels/{id}/channels?session_id={id}");
        let (mut socket, _) = tokio_tungstenite::client_async(url, relay.connect()?)
            .await
            .map_err(io::Error::other)?;
        let allow_subprocess = if allow_subprocess { "True" } else { "False" };
        let code = format!(
            "from pinfold_ipython.cell import serve\n\
             serve(get_ipython(), '/run/pinfold/stdout{pipes}', '/run/pinfold/stderr{pipes}', allow_subprocess={allow_subprocess})"
        );
        let execute = envelope(
            "shell",
            "execute_request",
            0,
            &json!({"code": code, "silent": true, "allow_stdin": true}),
        );
        socket.send(WsMessage::text(execute)).await.map_err(io::Error::other)?;
        socket.send(carrying(1, &[])).await.map_err(io::Error::other)?;

        let (mut sink, stream) = socket.split();
        let (arrived, incoming) = mpsc::unbounded_channel();
        relay.spawn(read(stream, arrived, max_body));
        let (outgoing, mut unsent) = mpsc::channel::<Bytes>(2 * MAX_UNSENT_FRAMES);
        relay.spawn(async move {
            // The kernel refuses a message that it has seen before, so each is numbered.
            let mut numbers = 2..;
            while let Some(bytes) = unsent.recv().await {
                for (chunk, number) in bytes.chunks(CHUNK).zip(&mut numbers) {
                    sink.send(carrying(number, chunk)).await.ok();
                }
            }
        });
        Ok(Self { id, incoming, outgoing, calls: Arc::default() })
    }

    pub(super) fn send(&self, Frame { kind, call, body }: Frame) -> io::Result<()> {
        let header = framing::header(kind as u8, call, &body)?;
        let pieces = if body.len() < CHUNK {
            vec![[header, body].concat().into()]
        } else {
            vec![header, body]
        };
        pieces
            .into_iter()
            .try_for_each(|piece| self.outgoing.try_send(piece))
            .map_err(|_| io::Error::other("it does not read its messages"))
    }

    /// Dropping the future loses nothing.
    pub(super) async fn receive(&mut self) -> io::Result<Message> {
        self.incoming.recv().await.ok_or_else(gone)?.0
    }

    /// Waits for interrupts that are on their way, which must not hit the next request.
    pub(super) async fn settle(&self) {
        tokio::time::timeout(Duration::from_secs(2), self.calls.write()).await.ok();
    }

    pub(super) fn interrupt(&self, relay: &Relay) {
        self.fire(relay, Method::POST, "/interrupt");
    }

    /// Has the gateway forget a kernel that has been killed.
    pub(super) fn delete(self, relay: &Relay) {
        self.fire(relay, Method::DELETE, "");
    }

    fn fire(&self, relay: &Relay, method: Method, action: &str) {
        // Outside a runtime, as when a step is dropped with its runtime, the container is ending.
        if tokio::runtime::Handle::try_current().is_ok()
            && let Ok(connection) = relay.connect()
        {
            let call = rest(connection, method, format!("/api/kernels/{}{action}", self.id));
            let in_flight = Arc::clone(&self.calls).try_read_owned();
            relay.spawn(async { drop((call.await, in_flight)) });
        }
    }
}

async fn read(
    mut stream: SplitStream<WebSocketStream<DuplexStream>>,
    arrived: mpsc::UnboundedSender<Arrival>,
    max_body: usize,
) {
    let kibibytes = |bytes: usize| u32::try_from(bytes / 1024 + 1).unwrap_or(u32::MAX);
    let (room, mut unread) =
        (Arc::new(Semaphore::new(kibibytes(max_body) as usize)), BytesMut::new());
    let error = loop {
        match framing::parse(&mut unread, max_body) {
            Ok(Some(message)) => {
                let share =
                    Arc::clone(&room).acquire_many_owned(kibibytes(message.body.len())).await.ok();
                arrived.send((Ok(message), share)).ok();
                continue;
            }
            Ok(None) => {}
            Err(error) => break error,
        }
        let next = tokio::select! {
            next = stream.next() => next,
            () = arrived.closed() => return,
        };
        match next {
            Some(Ok(WsMessage::Binary(message))) => {
                unread.extend_from_slice(buffers(&message).unwrap_or_default());
            }
            Some(Ok(WsMessage::Text(message))) => {
                if let Err(error) = check_still_serving(&message) {
                    break error;
                }
            }
            Some(Ok(_)) => {}
            Some(Err(_)) | None => break gone(),
        }
    };
    arrived.send((Err(error), None)).ok();
}

async fn rest(connection: DuplexStream, method: Method, path: String) -> io::Result<Bytes> {
    let request = Request::builder()
        .method(method)
        .uri(&path)
        .header("host", "localhost")
        .header("connection", "close");
    let request = request.body(Full::new(Bytes::from("{}"))).map_err(io::Error::other)?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(connection))
        .await
        .map_err(|_| gone())?;
    let exchange = async move {
        let response = sender.send_request(request).await.map_err(|_| gone())?;
        let status = response.status();
        let body = Limited::new(response.into_body(), MAX_REST_BODY)
            .collect()
            .await
            .map_err(io::Error::other)?
            .to_bytes();
        if status.is_success() {
            Ok(body)
        } else {
            Err(io::Error::other(format!("the gateway answered {path} with {status}")))
        }
    };
    tokio::join!(exchange, connection).0
}

fn envelope(channel: &str, kind: &str, number: u64, content: &Json) -> String {
    let header = json!({"msg_id": number.to_string(), "msg_type": kind, "session": "pinfold", "username": "", "version": "5.3"});
    json!({"channel": channel, "header": header, "parent_header": {}, "metadata": {}, "content": content}).to_string()
}

/// A message with one buffer: the number of parts, where each starts, and the parts.
fn carrying(number: u64, data: &[u8]) -> WsMessage {
    const TABLE: u32 = 12;
    let envelope = envelope("stdin", "input_reply", number, &json!({}));
    let mut message = BytesMut::with_capacity(TABLE as usize + envelope.len() + data.len());
    for word in [2, TABLE, TABLE + u32::try_from(envelope.len()).unwrap_or_default()] {
        message.put_u32(word);
    }
    message.extend_from_slice(envelope.as_bytes());
    message.extend_from_slice(data);
    WsMessage::Binary(message.freeze())
}

/// All that follows the envelope of such a message.
fn buffers(message: &[u8]) -> Option<&[u8]> {
    let start = message.get(8..12)?.get_u32();
    message.get(start as usize..)
}

/// The cell never ends unless it has failed.
fn check_still_serving(message: &str) -> io::Result<()> {
    #[derive(Deserialize, Default)]
    #[serde(default)]
    struct Reply {
        msg_type: String,
        content: Failure,
    }
    #[derive(Deserialize, Default)]
    #[serde(default)]
    struct Failure {
        ename: String,
        evalue: String,
    }
    match serde_json::from_str(message) {
        Ok(Reply { msg_type, content: Failure { ename, evalue } })
            if msg_type == "execute_reply" =>
        {
            Err(io::Error::other(format!("it stopped serving, with {ename:.100}: {evalue:.500}")))
        }
        _ => Ok(()),
    }
}
