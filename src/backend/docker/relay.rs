//! Many connections over one container's stdin and stdout. `docker/pinfold_relay` is the other side.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bollard::container::{AttachContainerResults, LogOutput};
use bytes::{Bytes, BytesMut};
use futures_util::{Stream, StreamExt};
use parking_lot::Mutex;
use serde_json::{Value as Json, json};
use tokio::io::{
    AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream, WriteHalf,
};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::backend::framing::{self, Message};
use crate::{Frame, FrameKind};

const OPEN_GATEWAY: u8 = 0;
const OPEN_SERVICE: u8 = 1;
const DATA: u8 = 2;
const CLOSE: u8 = 3;
const STDOUT: u8 = 4;
const STDERR: u8 = 5;

const MAX_CHUNK: usize = 1 << 20;
/// Chunks of output that wait for a step to take them. Beyond that, the code's `print` waits.
const OUTPUT_BACKLOG: usize = 16;
const MAX_DIAGNOSTICS: usize = 2000;
/// Pairs of pipes that the relay makes, one for each kernel.
const MAX_KERNELS: u32 = 32;

pub(super) struct Relay {
    shared: Arc<Shared>,
    outgoing: mpsc::Sender<(u8, u32, Bytes)>,
    opened: AtomicU32,
    /// Aborting these closes the connection to the container, which ends it.
    tasks: Mutex<JoinSet<()>>,
}

type Connection = Arc<tokio::sync::Mutex<WriteHalf<DuplexStream>>>;

#[derive(Default)]
struct Shared {
    /// `None` once the container has gone.
    connections: Mutex<Option<HashMap<u32, Connection>>>,
    /// The end of what the relay and the gateway have written to stderr.
    diagnostics: Mutex<Vec<u8>>,
    /// Held by each caller who needs an answer, whether or not a step is taking output.
    waiting: Arc<()>,
    printers: Mutex<HashMap<u32, Printer>>,
}

#[derive(Clone)]
struct Printer {
    backlog: mpsc::Sender<Frame>,
    /// Has a third holder, besides the map and the one who prints, while a request is running.
    listening: Arc<()>,
}

/// What one kernel prints. It arrives before any later bytes on a connection.
pub(super) struct Printed {
    pub(super) pipes: u32,
    pub(super) backlog: mpsc::Receiver<Frame>,
    listening: Weak<()>,
}

impl Printed {
    /// While the result is held, this kernel's output is not dropped for another kernel's sake.
    pub(super) fn listen(&self) -> Option<Arc<()>> {
        self.listening.upgrade()
    }
}

impl Relay {
    pub(super) fn new(streams: AttachContainerResults) -> Self {
        let AttachContainerResults { output, mut input } = streams;
        let shared =
            Arc::new(Shared { connections: Some(HashMap::new()).into(), ..Shared::default() });
        let (outgoing, mut unsent) = mpsc::channel::<(u8, u32, Bytes)>(4);

        let mut tasks = JoinSet::new();
        let receiver = Arc::clone(&shared);
        tasks.spawn(async move {
            receiver.receive(output).await.ok();
            receiver.close().await;
        });
        tasks.spawn(async move {
            while let Some((kind, connection, data)) = unsent.recv().await
                && let Ok(header) = framing::header(kind, connection, &data)
                && input.write_all(&[header, data].concat()).await.is_ok()
                && input.flush().await.is_ok()
            {}
        });
        Self { shared, outgoing, opened: AtomicU32::new(0), tasks: tasks.into() }
    }

    /// Takes a pair of pipes that no kernel has.
    pub(super) fn printed(&self) -> io::Result<Printed> {
        let mut printers = self.shared.printers.lock();
        printers.retain(|_, printer| !printer.backlog.is_closed());
        let pipes = (0..MAX_KERNELS).find(|pipes| !printers.contains_key(pipes));
        let pipes = pipes.ok_or_else(|| io::Error::other("its container has too many kernels"))?;
        let ((sender, backlog), listening) = (mpsc::channel(OUTPUT_BACKLOG), Arc::new(()));
        let printed = Printed { pipes, backlog, listening: Arc::downgrade(&listening) };
        printers.insert(pipes, Printer { backlog: sender, listening });
        Ok(printed)
    }

    pub(super) fn is_connected(&self) -> bool {
        self.shared.connections.lock().is_some()
    }

    pub(super) fn disconnect(&self) {
        self.tasks.lock().abort_all();
        *self.shared.connections.lock() = None;
        self.shared.printers.lock().clear();
    }

    pub(super) fn diagnostics(&self) -> String {
        String::from_utf8_lossy(&self.shared.diagnostics.lock()).trim().into()
    }

    /// While the result is held, output that nobody takes is dropped and not left to block others.
    pub(super) fn insist(&self) -> impl Send + use<> {
        Arc::clone(&self.shared.waiting)
    }

    /// Runs a task for no longer than the relay lives.
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let mut tasks = self.tasks.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn(task);
    }

    /// A TCP connection to the gateway. It is made once the gateway listens.
    pub(super) fn connect(&self) -> io::Result<DuplexStream> {
        self.open(OPEN_GATEWAY)
    }

    /// Calls one of `docker/pinfold_relay/services.py`, whose answer may be `limit` bytes long.
    pub(super) fn call<'a>(
        &self,
        service: &str,
        arguments: &[Json],
        data: &'a [u8],
        limit: usize,
    ) -> impl Future<Output = io::Result<Vec<u8>>> + use<'a> {
        let request = json!([&[json!(service), json!(data.len())], arguments].concat());
        let connection = self.open(OPEN_SERVICE);
        async move {
            let (reader, mut writer) = tokio::io::split(connection?);
            // A request that is refused is not read to its end, but its answer says why.
            let ask = async {
                writer.write_all(format!("{request}\n").as_bytes()).await.ok();
                writer.write_all(data).await.ok();
                std::future::pending().await
            };
            tokio::select! {
                answer = read_answer(reader, limit) => answer,
                never = ask => never,
            }
        }
    }

    fn open(&self, kind: u8) -> io::Result<DuplexStream> {
        let number = self.opened.fetch_add(1, Ordering::Relaxed);
        let (theirs, ours) = tokio::io::duplex(MAX_CHUNK);
        let (mut reader, writer) = tokio::io::split(ours);
        self.shared
            .connections
            .lock()
            .as_mut()
            .ok_or_else(gone)?
            .insert(number, Arc::new(writer.into()));
        let (outgoing, shared) = (self.outgoing.clone(), Arc::clone(&self.shared));
        self.spawn(async move {
            let (mut kind, mut chunk) = (kind, BytesMut::new());
            while outgoing.send((kind, number, chunk.split().freeze())).await.is_ok()
                && kind != CLOSE
            {
                chunk.reserve(64 << 10);
                kind =
                    if matches!(reader.read_buf(&mut chunk).await, Ok(1..)) { DATA } else { CLOSE };
            }
            shared.connections.lock().as_mut().map(|connections| connections.remove(&number));
        });
        Ok(theirs)
    }
}

impl Shared {
    async fn receive<E>(
        &self,
        mut output: impl Stream<Item = Result<LogOutput, E>> + Unpin,
    ) -> io::Result<()> {
        let (mut unread, mut shedding) = (BytesMut::new(), HashSet::new());
        while let Some(Ok(chunk)) = output.next().await {
            if let LogOutput::StdErr { message } = chunk {
                let mut diagnostics = self.diagnostics.lock();
                diagnostics.extend(message);
                let excess = diagnostics.len().saturating_sub(MAX_DIAGNOSTICS);
                diagnostics.drain(..excess);
                continue;
            }
            unread.extend_from_slice(chunk.as_ref());
            while let Some(Message { kind, call: number, body }) =
                framing::parse(&mut unread, MAX_CHUNK)?
            {
                let connection =
                    self.connections.lock().as_ref().and_then(|all| all.get(&number).cloned());
                match (kind, connection) {
                    (STDOUT, _) => {
                        self.print(Frame::new(FrameKind::Stdout, body), number, &mut shedding)
                            .await;
                    }
                    (STDERR, _) => {
                        self.print(Frame::new(FrameKind::Stderr, body), number, &mut shedding)
                            .await;
                    }
                    (DATA, Some(connection)) => {
                        connection.lock().await.write_all(&body).await.unwrap_or_default();
                    }
                    (_, Some(connection)) => connection.lock().await.shutdown().await?,
                    (_, None) => {}
                }
            }
        }
        Ok(())
    }

    /// A thread that prints without end between steps must not block file transfers, or another
    /// kernel, for ever. `shedding` has the pipes whose reader has stalled.
    async fn print(&self, output: Frame, pipes: u32, shedding: &mut HashSet<u32>) {
        let Some(Printer { backlog, listening }) = self.printers.lock().get(&pipes).cloned() else {
            return;
        };
        loop {
            let blocks_others = Arc::strong_count(&self.waiting) > 1
                || (Arc::strong_count(&listening) < 3 && self.printers.lock().len() > 1);
            if shedding.contains(&pipes) && blocks_others && backlog.capacity() == 0 {
                return;
            }
            if let Ok(room) =
                tokio::time::timeout(Duration::from_millis(500), backlog.reserve()).await
            {
                shedding.remove(&pipes);
                return room.map_or((), |room| room.send(output));
            }
            shedding.insert(pipes);
        }
    }

    async fn close(&self) {
        self.printers.lock().clear();
        let connections = self.connections.lock().take();
        for connection in connections.into_iter().flat_map(HashMap::into_values) {
            connection.lock().await.shutdown().await.ok();
        }
    }
}

async fn read_answer(connection: impl AsyncRead + Unpin, limit: usize) -> io::Result<Vec<u8>> {
    const MAX_STATUS: u64 = 32;
    let (mut connection, mut status) = (BufReader::new(connection), String::new());
    (&mut connection).take(MAX_STATUS).read_line(&mut status).await?;
    let parse = |(errno, size): (&str, &str)| {
        Some((errno.parse().ok()?, size.strip_suffix('\n')?.parse().ok()?))
    };
    match status.split_once(' ').and_then(parse).ok_or_else(gone)? {
        (0, size) if size <= limit => {
            let mut answer = vec![0; size];
            connection.read_exact(&mut answer).await.map(|_| answer).map_err(|_| gone())
        }
        (0, _) => Err(io::ErrorKind::FileTooLarge.into()),
        (errno, _) => Err(io::Error::from_raw_os_error(errno)),
    }
}

pub(super) fn gone() -> io::Error {
    io::Error::new(
        io::ErrorKind::ConnectionAborted,
        "its container has stopped or was removed, and its files with it",
    )
}
