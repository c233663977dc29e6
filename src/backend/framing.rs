//! Messages on a stream of bytes: a kind, a number and a size, and then the body.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use bytes::{Buf, BufMut, Bytes, BytesMut};

use crate::{Config, Fault, Frame, FrameKind, config};

const HEADER: usize = 9;
/// A buffer larger than this is not kept for reuse.
const MAX_KEPT: usize = 64 << 10;

/// A frame whose kind has not been checked.
pub(crate) struct Message {
    pub(crate) kind: u8,
    pub(crate) call: u32,
    pub(crate) body: Bytes,
}

impl Message {
    pub(crate) fn into_frame(self) -> Result<Frame, Fault> {
        let kind =
            FrameKind::from_kernel(self.kind).ok_or_else(|| crashed("it sent an unknown frame"))?;
        Ok(Frame { kind, call: self.call, body: self.body })
    }
}

/// The largest body that a kernel has reason to send.
pub(crate) fn max_body(config: &Config) -> usize {
    // A display or an error report can be larger than a small `max_value_mb`.
    const LEAST_MB: u32 = 17;
    config::bytes(config.max_value_mb.max(config.max_output_mb).max(LEAST_MB))
}

pub(crate) fn header(kind: u8, call: u32, body: &[u8]) -> io::Result<Bytes> {
    let mut header = BytesMut::with_capacity(HEADER);
    header.put_u8(kind);
    header.put_u32_le(call);
    header.put_u32_le(body.len().try_into().map_err(io::Error::other)?);
    Ok(header.freeze())
}

/// Takes the first message, if all of it has arrived.
pub(crate) fn parse(unread: &mut BytesMut, max_body: usize) -> io::Result<Option<Message>> {
    let Some(mut header) = unread.get(..HEADER) else { return Ok(None) };
    let (kind, call, size) = (header.get_u8(), header.get_u32_le(), header.get_u32_le() as usize);
    if size > max_body {
        return Err(io::Error::other("it sent a message that is too large"));
    }
    if unread.len() < HEADER + size {
        unread.reserve(HEADER + size - unread.len());
        return Ok(None);
    }
    let body = unread.split_to(HEADER + size).freeze().slice(HEADER..);
    if size > MAX_KEPT {
        *unread = BytesMut::from(&unread[..]);
    }
    Ok(Some(Message { kind, call, body }))
}

/// Reads the word of a kernel's watcher: `memory`, or the status with which the kernel ended.
pub(crate) fn death(cause: &[u8]) -> Fault {
    match str::from_utf8(cause).unwrap_or_default() {
        "memory" => Fault::OutOfMemory,
        cause => match cause.parse() {
            Ok(status) => crashed(format!("it ended with {}", ExitStatus::from_raw(status))),
            Err(_) => crashed("it was killed"),
        },
    }
}

#[expect(clippy::needless_pass_by_value, reason = "it is passed to `map_err`")]
pub(crate) fn crashed(how: impl ToString) -> Fault {
    Fault::Crashed(how.to_string())
}
