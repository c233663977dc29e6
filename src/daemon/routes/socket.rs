//! The websocket, which carries the kernel's own frames. `src/backend/remote/link.rs` has its messages.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{Message, WebSocket};
use axum::extract::{State, WebSocketUpgrade};
use bytes::Bytes;
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::super::Daemon;
use super::super::error::{ApiError, Reply};
use super::super::hosted::Hosted;
use super::super::tenant::{Share, Tenant};
use super::App;
use super::admit::Running;
use crate::backend::remote::link::{self, Control, Joined, Joiner, Notice, Order, Terms};
use crate::sandbox::relay::Peer;
use crate::{Fault, Frame, State as Variables, config};

const MAX_INTRODUCTION: usize = 4;
/// Frames that wait for a client, before its kernel does.
const BACKLOG: usize = 4;
const QUEUED_REPLIES: usize = 2;
/// A client runs tools between its reads, so this is longer than a request's patience.
const WRITE_TIMEOUT: Duration = Duration::from_hours(1);

/// What takes a turn, or ends the session.
enum Job {
    Introduce { is_first: bool, request: Bytes },
    Request(Bytes, mpsc::Receiver<Option<Frame>>),
    Install(Vec<String>),
    Leave,
}

enum Outgoing {
    Frame(Frame),
    Notice(Notice),
}

struct Session {
    daemon: Arc<Daemon>,
    hosted: Arc<Hosted>,
    out: mpsc::Sender<Outgoing>,
    introduction: Vec<Bytes>,
    introduction_shares: Vec<Share>,
    /// The kernel's restarts, as far as the client knows.
    restarts: u64,
}

pub(super) async fn upgrade(
    State(daemon): App,
    Running(hosted): Running,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Reply {
    drop(hosted.admit_call().await?);
    let upgrade = upgrade.map_err(ApiError::invalid)?.read_buffer_size(link::READ_BUFFER);
    Ok(upgrade.max_message_size(link::PIECE).max_frame_size(link::PIECE).on_upgrade(|socket| {
        let (tasks, tenant) = (daemon.tasks.clone(), Arc::clone(&hosted.tenant));
        drop(tenant.spawn(tasks.track_future(converse(daemon, hosted, socket))));
        async {}
    }))
}

async fn converse(daemon: Arc<Daemon>, hosted: Arc<Hosted>, socket: WebSocket) {
    let ((sink, stream), closed) = (socket.split(), CancellationToken::new());
    let ((out, unsent), (jobs, waiting)) =
        (mpsc::channel(BACKLOG), mpsc::channel(MAX_INTRODUCTION + 2));
    let (restarts, tenant) = (hosted.main.restarts(), Arc::clone(&hosted.tenant));
    let session = Session {
        daemon,
        hosted,
        out,
        introduction: Vec::new(),
        introduction_shares: Vec::new(),
        restarts,
    };
    let write = async {
        write(sink, unsent).await;
        closed.cancel();
    };
    // In this order, a short step's request is read, run and answered in one poll.
    futures_util::future::join3(
        closed.run_until_cancelled(read(stream, jobs, &tenant)),
        session.work(waiting),
        write,
    )
    .await;
}

/// Ends when the client goes, or breaks the protocol. That interrupts its request.
async fn read(
    mut stream: SplitStream<WebSocket>,
    jobs: mpsc::Sender<(Job, Reply<Share>)>,
    tenant: &Tenant,
) -> Option<()> {
    let mut replies: Option<mpsc::Sender<Option<Frame>>> = None;
    let (quota, mut joiner) =
        (&tenant.request_bytes, Joiner::new(config::bytes(tenant.max_request_mb)));
    // What the frame that is arriving has of the quota.
    let mut shares = Ok(Vec::new());
    loop {
        let (size, order) = match stream.next().await?.ok()? {
            Message::Binary(piece) => match joiner.push(piece) {
                Joined::Partly => {
                    shares = shares.and_then(|mut shares| {
                        shares.push(quota.take(link::PIECE)?);
                        Ok(shares)
                    });
                    if shares.is_err() {
                        joiner.discard_body();
                    }
                    continue;
                }
                Joined::Whole(frame) => {
                    let size = std::mem::replace(&mut shares, Ok(Vec::new())).map(|_| frame.len());
                    (size, link::decode_order(frame)?)
                }
                Joined::TooLarge => return None,
            },
            Message::Text(text) => {
                (Ok(text.len()), Order::Control(serde_json::from_str(&text).ok()?))
            }
            Message::Close(_) => return None,
            Message::Ping(_) | Message::Pong(_) => continue,
        };
        let job = match order {
            Order::Introduction { is_first, request } => Job::Introduce { is_first, request },
            Order::Control(Control::Install(requirements)) => Job::Install(requirements),
            Order::Control(Control::Leave) => Job::Leave,
            Order::Request(request) => {
                let (sender, receiver) = mpsc::channel(QUEUED_REPLIES);
                replies = Some(sender);
                Job::Request(request, receiver)
            }
            // One that comes after its request has ended goes nowhere.
            Order::Reply(_) | Order::Control(Control::Interrupt) => {
                // A reply that was over the quota has lost its body, and cannot be asked for again.
                size.ok()?;
                let reply = if let Order::Reply(frame) = order { Some(frame) } else { None };
                replies.as_ref()?.send(reply).await.ok();
                continue;
            }
        };
        jobs.try_send((job, size.and_then(|size| quota.take(size)))).ok()?;
    }
}

async fn write(
    mut sink: SplitSink<WebSocket, Message>,
    mut unsent: mpsc::Receiver<Outgoing>,
) -> Option<()> {
    let mut batch = Vec::new();
    while unsent.recv_many(&mut batch, BACKLOG).await > 0 {
        let mut messages =
            futures_util::stream::iter(batch.drain(..).flat_map(Outgoing::messages).map(Ok));
        tokio::time::timeout(WRITE_TIMEOUT, sink.send_all(&mut messages)).await.ok()?.ok()?;
    }
    tokio::time::timeout(Duration::from_secs(1), sink.close()).await.ok()?.ok()
}

impl Session {
    async fn work(mut self, mut jobs: mpsc::Receiver<(Job, Reply<Share>)>) {
        self.tell(Notice::Hello(self.terms())).await;
        let gone = self.hosted.gone.clone();
        while let Some(Some((job, share))) = gone.run_until_cancelled(jobs.recv()).await {
            let done = match (job, share) {
                (Job::Introduce { is_first, request }, Ok(share)) => {
                    let kept = if is_first { 0 } else { MAX_INTRODUCTION - 1 };
                    self.introduction.truncate(kept);
                    self.introduction.push(request);
                    self.introduction_shares.truncate(kept);
                    self.introduction_shares.push(share);
                    continue;
                }
                (Job::Introduce { .. } | Job::Leave, _) => break,
                (_, Err(error)) => Err(error),
                (Job::Request(request, replies), _share) => self.request(request, replies).await,
                (Job::Install(requirements), _share) => self.install(&requirements).await,
            };
            match done {
                Ok(last) => self.tell(last).await,
                Err(error) if error.status == ApiError::MOVED => break,
                Err(ApiError { message, status }) => {
                    let advice = if status.as_u16() == 429 {
                        "try again later"
                    } else {
                        "see the daemon's log"
                    };
                    let (problem, advice) = message.rsplit_once("; ").unwrap_or((&message, advice));
                    self.tell(Notice::Refused { problem: problem.into(), advice: advice.into() })
                        .await;
                }
            }
        }
        // If the sandbox is dead, the client learns that when it connects again.
        self.tell(Notice::Moved).await;
    }

    /// Returns the last message, which is sent once the kernel is free for the client's next.
    async fn request(
        &mut self,
        request: Bytes,
        mut replies: mpsc::Receiver<Option<Frame>>,
    ) -> Reply<Outgoing> {
        let Self { hosted, daemon, .. } = &*self;
        let _share = hosted.tenant.running_steps.take(1)?;
        let turn = async { Reply::Ok((hosted.admit_step().await?, hosted.main.turn().await?)) };
        let (pass, mut turn) = tokio::select! {
            biased;
            turn = turn => turn?,
            _ = replies.recv() => return Ok(self.recovered(Some(Fault::Interrupted), Variables::Kept).into()),
        };
        hosted.prepare(&mut turn, &self.introduction).await?;
        if turn.restarts() != self.restarts {
            self.restarts = turn.restarts();
            let fault = Fault::Crashed(
                "that happened in another client's step, and this one did not run".into(),
            );
            return Ok(self.recovered(Some(fault), Variables::Lost).into());
        }

        let (stop, running) = (turn.stop.clone(), daemon.metrics.step());
        let peer = Peer { frames: &self.out, replies: &mut replies };
        let relay = async {
            self.tell(Notice::Accepted).await;
            turn.sandbox.relay(request, peer).await
        };
        let Some(ended) = stop.run_until_cancelled(relay).await else {
            turn.sandbox.settle().await?;
            return Err(hosted.stopped());
        };
        drop(running);
        let (last, state) = ended?;
        self.restarts = turn.restarts();
        // From here on, a client that does not read holds nobody up.
        drop((turn, pass));
        match last {
            Ok(frame) if state == Variables::Kept => Ok(frame.into()),
            Ok(frame) => {
                self.tell(self.recovered(None, state)).await;
                Ok(frame.into())
            }
            Err(fault) => Ok(self.recovered(Some(fault), state).into()),
        }
    }

    async fn install(&self, requirements: &[String]) -> Reply<Outgoing> {
        let _admission =
            (self.hosted.tenant.running_steps.take(1)?, self.hosted.admit_step().await?);
        self.hosted.install(requirements).await.map(|()| Notice::Accepted.into())
    }

    fn recovered(&self, fault: Option<Fault>, state: Variables) -> Notice {
        Notice::Recovered { fault, state, restarts: self.restarts }
    }

    async fn tell(&self, message: impl Into<Outgoing>) {
        self.out.send(message.into()).await.ok();
    }

    fn terms(&self) -> Terms {
        let Hosted { config, tenant, handles, installed, .. } = &*self.hosted;
        Terms {
            timeout: config.timeout,
            wall_timeout: config.wall_timeout,
            memory_mb: config.memory_mb,
            workspace_mb: config.workspace_mb,
            max_value_mb: config.max_value_mb.min(tenant.max_request_mb.saturating_sub(1)),
            network: config.network,
            allow_subprocess: config.allow_subprocess,
            packages: installed.lock().requirements.iter().cloned().collect(),
            can_roll_back: handles.can_roll_back,
            has_tmp: self.hosted.has_tmp(),
            restarts: self.restarts,
        }
    }
}

impl Outgoing {
    fn messages(self) -> Vec<Message> {
        match self {
            Self::Frame(frame) => link::pieces(link::encode(&frame)).map(Message::from).collect(),
            Self::Notice(notice) => vec![serde_json::to_string(&notice).unwrap_or_default().into()],
        }
    }
}

impl From<Frame> for Outgoing {
    fn from(frame: Frame) -> Self {
        Self::Frame(frame)
    }
}

impl From<Notice> for Outgoing {
    fn from(notice: Notice) -> Self {
        Self::Notice(notice)
    }
}
