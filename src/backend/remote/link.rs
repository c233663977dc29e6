//! The messages on sandboxd's websocket. A binary one is a frame, or a piece of one, and a text one
//! is JSON.

use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;

use crate::{Fault, Frame, FrameKind, State};

pub(crate) const PATH: &str = "/pinfold/v1/kernel";
/// In the file API, the folder for temporary files of a sandbox that does not see it as `/tmp`.
pub(crate) const TMPDIR: &str = "/pinfold/tmp";
/// The kind of a frame that holds a request of the client's introduction, numbered from zero.
const INTRODUCTION: u8 = 16;
/// Most messages are small, and a daemon has thousands of sockets.
pub(crate) const READ_BUFFER: usize = 16 << 10;
/// The largest message. A binary one of this size is continued by the next. So a large frame can be
/// counted as it arrives, and no socket's buffers grow to its size.
pub(crate) const PIECE: usize = 256 << 10;
/// A frame's kind and its call.
const HEADER: usize = 5;

/// From the client. It has one request or one install under way at a time.
#[derive(Debug, PartialEq)]
pub(crate) enum Order {
    /// One of the requests that give the kernel this client's settings and tools.
    Introduction {
        is_first: bool,
        request: Bytes,
    },
    Request(Bytes),
    Reply(Frame),
    Control(Control),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Control {
    Interrupt,
    Install(Vec<String>),
    /// From a replica that passes the messages on, and is stopping. It is answered by `Moved`.
    Leave,
}

impl std::fmt::Display for Control {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&serde_json::to_string(self).unwrap_or_default())
    }
}

/// From the daemon, besides the kernel's frames.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Notice {
    /// The first message.
    Hello(Terms),
    /// The request has its turn, or the install is done.
    Accepted,
    /// It was not started, and will not be.
    Refused { problem: String, advice: String },
    /// The kernel had to be recovered. Without a fault, the request's last frame follows.
    Recovered { fault: Option<Fault>, state: State, restarts: u64 },
    /// The sandbox is no longer here, and nothing was started. Connect again to find it.
    Moved,
}

/// What a sandbox's template allows.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[expect(clippy::struct_excessive_bools, reason = "each is a fact of its own")]
pub(crate) struct Terms {
    pub(crate) timeout: Option<f64>,
    pub(crate) wall_timeout: Option<f64>,
    pub(crate) memory_mb: u32,
    pub(crate) workspace_mb: u32,
    pub(crate) max_value_mb: u32,
    pub(crate) network: bool,
    pub(crate) allow_subprocess: bool,
    pub(crate) packages: Vec<String>,
    pub(crate) can_roll_back: bool,
    pub(crate) has_tmp: bool,
    /// How often its variables have been lost.
    pub(crate) restarts: u64,
}

/// Puts a frame together from its pieces.
pub(crate) struct Joiner {
    kept: Vec<u8>,
    received: usize,
    limit: usize,
}

pub(crate) enum Joined {
    Partly,
    Whole(Bytes),
    TooLarge,
}

impl Joiner {
    pub(crate) fn new(max_body: usize) -> Self {
        Self { kept: Vec::new(), received: 0, limit: max_body.saturating_add(HEADER) }
    }

    pub(crate) fn push(&mut self, piece: Bytes) -> Joined {
        self.received += piece.len();
        if self.received > self.limit {
            return Joined::TooLarge;
        } else if piece.len() == PIECE {
            self.kept.extend_from_slice(&piece);
            return Joined::Partly;
        }
        self.received = 0;
        if self.kept.is_empty() {
            return Joined::Whole(piece);
        }
        self.kept.extend_from_slice(&piece);
        Joined::Whole(std::mem::take(&mut self.kept).into())
    }

    /// Keeps no more of the frame so far than it takes to refuse it.
    #[cfg(feature = "daemon")]
    pub(crate) fn discard_body(&mut self) {
        self.kept.truncate(HEADER);
        self.kept.shrink_to_fit();
    }
}

/// The messages that carry an encoded frame. The last is short, even if it has to be empty.
pub(crate) fn pieces(mut frame: Bytes) -> impl Iterator<Item = Bytes> {
    (0..=frame.len() / PIECE).map(move |_| frame.split_to(PIECE.min(frame.len())))
}

pub(crate) fn socket_limits() -> WebSocketConfig {
    let limits = WebSocketConfig::default().read_buffer_size(READ_BUFFER);
    limits.max_message_size(Some(PIECE)).max_frame_size(Some(PIECE))
}

pub(crate) fn encode(frame: &Frame) -> Bytes {
    encode_parts(frame.kind as u8, frame.call, &frame.body)
}

pub(super) fn encode_introduction(number: u32, request: &[u8]) -> Bytes {
    encode_parts(INTRODUCTION, number, request)
}

pub(crate) fn decode_frame(message: Bytes) -> Option<Frame> {
    let (kind, call, body) = decode_parts(message)?;
    Some(Frame { kind: FrameKind::from_kernel(kind)?, call, body })
}

pub(crate) fn decode_order(message: Bytes) -> Option<Order> {
    Some(match decode_parts(message)? {
        (INTRODUCTION, number, request) => Order::Introduction { is_first: number == 0, request },
        (kind, _, request) if kind == FrameKind::Request as u8 => Order::Request(request),
        (kind, call, body) if kind == FrameKind::Reply as u8 => {
            Order::Reply(Frame { kind: FrameKind::Reply, call, body })
        }
        _ => return None,
    })
}

fn encode_parts(kind: u8, call: u32, body: &[u8]) -> Bytes {
    let mut message = Vec::with_capacity(HEADER + body.len());
    message.put_u8(kind);
    message.put_u32_le(call);
    message.put_slice(body);
    message.into()
}

fn decode_parts(mut message: Bytes) -> Option<(u8, u32, Bytes)> {
    Some((message.try_get_u8().ok()?, message.try_get_u32_le().ok()?, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_of_any_size_are_joined_as_they_were_sent() {
        let mut joiner = Joiner::new(2 * PIECE + 1 - HEADER);
        for size in [HEADER, PIECE - 1, PIECE, PIECE + 1, 2 * PIECE, 2 * PIECE + 1] {
            let frame: Bytes = (0..=250).cycle().take(size).collect();
            let joined: Vec<_> = pieces(frame.clone()).map(|piece| joiner.push(piece)).collect();
            let (last, earlier) = joined.split_last().unwrap();
            assert!(earlier.iter().all(|each| matches!(each, Joined::Partly)));
            assert!(matches!(last, Joined::Whole(whole) if *whole == frame));
        }
        let too_large = pieces(vec![0; 2 * PIECE + 2].into()).map(|piece| joiner.push(piece));
        assert!(matches!(too_large.collect::<Vec<_>>()[..], [.., Joined::TooLarge]));
    }
}
