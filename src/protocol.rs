//! The frames that pass between a [`Sandbox`](crate::Sandbox) and its kernel.
//!
//! `kernels/pinfold_kernel/protocol.py` is the other side.

use bytes::Bytes;

/// One message. A backend carries it without looking into its body.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Frame {
    /// What the body holds.
    pub kind: FrameKind,
    /// Pairs a reply with its call. Zero, except for a call from a secondary thread.
    pub call: u32,
    /// Raw bytes for printed output, and a value in the wire format for the rest.
    pub body: Bytes,
}

/// What a [`Frame`] holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum FrameKind {
    /// To the kernel: do this. It is answered by one `Done` or one `Failed`.
    Request = 0,
    /// To the kernel: the outcome of a `Call`.
    Reply = 1,
    /// The code wrote to stdout.
    Stdout = 2,
    /// The code wrote to stderr.
    Stderr = 3,
    /// The code displayed something.
    Display = 4,
    /// The code called a tool, and waits for the `Reply`.
    Call = 5,
    /// The request succeeded.
    Done = 6,
    /// The request raised an exception.
    Failed = 7,
}

impl Frame {
    /// A frame that belongs to no secondary thread's call.
    pub fn new(kind: FrameKind, body: impl Into<Bytes>) -> Self {
        Self { kind, call: 0, body: body.into() }
    }
}

impl FrameKind {
    /// The kind with this number, if a kernel may send it.
    pub fn from_kernel(number: u8) -> Option<Self> {
        [Self::Stdout, Self::Stderr, Self::Display, Self::Call, Self::Done, Self::Failed]
            .into_iter()
            .find(|&kind| kind as u8 == number)
    }

    /// Whether a frame of this kind is the last of its request.
    pub fn ends_request(self) -> bool {
        matches!(self, Self::Done | Self::Failed)
    }
}
