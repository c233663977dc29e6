//! Gives the targets in `fuzz/` the decoders that are not public.

use bytes::{Bytes, BytesMut};

use crate::backend::framing;
use crate::backend::remote::link;

/// Reads the bytes as a stream from a kernel, and as a message on the daemon's websocket.
pub fn frames(data: &[u8]) {
    let mut unread = BytesMut::from(data);
    while let Ok(Some(message)) = framing::parse(&mut unread, 1 << 16) {
        framing::death(&message.body);
        message.into_frame().ok();
    }
    let message = Bytes::copy_from_slice(data);
    if let Some(frame) = link::decode_frame(message.clone()) {
        assert_eq!(link::encode(&frame), message);
    }
    if let Some(link::Order::Reply(frame)) = link::decode_order(message.clone()) {
        assert_eq!(link::encode(&frame), message);
    }
    serde_json::from_slice::<link::Control>(data).ok();
    serde_json::from_slice::<link::Notice>(data).ok();
}
