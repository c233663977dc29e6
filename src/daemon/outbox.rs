//! A streamed reply, which holds its producer up when its client falls behind.

use std::convert::Infallible;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

const HIGH_WATER: usize = 1 << 20;
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(5);
const MAX_JOINED: usize = 256;

/// The reply ends when its last clone is dropped.
#[derive(Clone)]
pub(super) struct Outbox {
    pieces: mpsc::UnboundedSender<Bytes>,
    unsent: Arc<watch::Sender<usize>>,
}

impl Outbox {
    /// `keepalive` is sent after each silence.
    pub(super) fn new(keepalive: Bytes) -> (Self, Body) {
        let ((pieces, queue), unsent) =
            (mpsc::unbounded_channel(), Arc::new(watch::Sender::new(0)));
        let state = (queue, Arc::clone(&unsent), keepalive);
        let chunks = futures_util::stream::unfold(state, |(mut queue, unsent, keepalive)| async {
            let mut pieces: Vec<Bytes> = Vec::new();
            let chunk =
                match timeout(KEEPALIVE_INTERVAL, queue.recv_many(&mut pieces, MAX_JOINED)).await {
                    Ok(0) => return None,
                    Ok(_) => pieces.concat().into(),
                    Err(_) => keepalive.clone(),
                };
            unsent.send_modify(|unsent| *unsent -= pieces.iter().map(Bytes::len).sum::<usize>());
            Some((Ok::<_, Infallible>(chunk), (queue, unsent, keepalive)))
        });
        (Self { pieces, unsent }, Body::from_stream(chunks))
    }

    /// Returns whether the client is still there.
    pub(super) fn push(&self, piece: impl Into<Bytes>) -> bool {
        let piece = piece.into();
        self.unsent.send_modify(|unsent| *unsent += piece.len());
        self.pieces.send(piece).is_ok()
    }

    pub(super) fn backlog(&self) -> usize {
        *self.unsent.borrow()
    }

    /// Runs work that pushes here, no faster than the client reads. `None` if the client has gone,
    /// or has read nothing for longer than `patience`.
    pub(super) async fn pace<T>(
        &self,
        patience: Duration,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let mut work = std::pin::pin!(work);
        let paced = async {
            loop {
                let burst = poll_fn(|context| match work.as_mut().poll(context) {
                    Poll::Pending if self.backlog() > HIGH_WATER => Poll::Ready(None),
                    progress => progress.map(Some),
                });
                if let Some(done) = burst.await {
                    return Some(done);
                }
                let mut unsent = self.unsent.subscribe();
                timeout(patience, unsent.wait_for(|&unsent| unsent <= HIGH_WATER))
                    .await
                    .ok()?
                    .ok()?;
            }
        };
        tokio::select! {
            biased;
            () = self.pieces.closed() => None,
            done = paced => done,
        }
    }
}
