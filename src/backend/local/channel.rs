//! Frames to and from a child, and its printed output. `kernels/pinfold_host/channel.py` is the
//! other side.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;

use bytes::{Buf, Bytes, BytesMut};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use rustix::pipe::{PipeFlags, pipe_with};
use tokio::net::UnixStream;
use tokio::net::unix::pipe::Receiver;

use crate::FrameKind;
use crate::backend::framing::{self, Message};

/// A pipe holds this much, so one read takes all that was printed before a frame was sent.
const PIPE_CAPACITY: usize = 64 << 10;

pub(super) struct Channel {
    socket: UnixStream,
    /// Each is dropped when the child has closed its end.
    pipes: [(FrameKind, Option<Receiver>); 2],
    max_body: usize,
    unread: BytesMut,
    /// Written while waiting for frames, so that a child that does not read cannot block a send.
    unsent: VecDeque<Bytes>,
    ready: VecDeque<Message>,
    closed: bool,
}

impl Channel {
    /// Also returns the child's ends: the socket, stdout and stderr.
    pub(super) fn new(max_body: usize) -> io::Result<(Self, [OwnedFd; 3])> {
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        let pipe = || {
            let (read, write) = pipe_with(PipeFlags::CLOEXEC)?;
            io::Result::Ok((Some(Receiver::from_owned_fd(read)?), write))
        };
        let (stdout, stderr) = (pipe()?, pipe()?);
        rustix::io::ioctl_fionbio(&ours, true)?;
        let channel = Self {
            socket: UnixStream::from_std(ours.into())?,
            pipes: [(FrameKind::Stdout, stdout.0), (FrameKind::Stderr, stderr.0)],
            max_body,
            unread: BytesMut::new(),
            unsent: VecDeque::new(),
            ready: VecDeque::new(),
            closed: false,
        };
        Ok((channel, [theirs, stdout.1, stderr.1]))
    }

    pub(super) fn send(&mut self, kind: FrameKind, call: u32, body: Bytes) -> io::Result<()> {
        const MAX_UNSENT_FRAMES: usize = 256;
        if self.unsent.len() > MAX_UNSENT_FRAMES {
            return Err(io::Error::other("it does not read its replies"));
        }
        self.unsent.extend([framing::header(kind as u8, call, &body)?, body]);
        self.write();
        Ok(())
    }

    /// The next message, or `None` once the child has gone. Dropping the future loses nothing.
    pub(super) async fn receive(&mut self) -> io::Result<Option<Message>> {
        loop {
            if let Some(message) = self.ready.pop_front() {
                return Ok(Some(message));
            } else if let Some(message) = framing::parse(&mut self.unread, self.max_body)? {
                self.read_pipes();
                self.ready.push_back(message);
                continue;
            } else if self.closed {
                return Ok(None);
            }
            let [(_, stdout), (_, stderr)] = &self.pipes;
            tokio::select! {
                readable = self.socket.readable() => readable.map(|()| self.read_socket())?,
                writable = self.socket.writable(), if !self.unsent.is_empty() => writable.map(|()| self.write())?,
                () = has_output(stdout.as_ref()) => self.read_pipes(),
                () = has_output(stderr.as_ref()) => self.read_pipes(),
            }
        }
    }

    fn read_socket(&mut self) {
        if self.unread.capacity() == self.unread.len() {
            self.unread.reserve(8 << 10);
        }
        match self.socket.try_read_buf(&mut self.unread) {
            Ok(1..) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => {
                self.closed = true;
                self.read_pipes();
            }
        }
    }

    /// Reads directly: the runtime may not have noticed yet that there is output.
    fn read_pipes(&mut self) {
        for (kind, pipe) in &mut self.pipes {
            let Some(open) = pipe else { continue };
            let mut output = Vec::with_capacity(PIPE_CAPACITY);
            match rustix::io::read(&*open, rustix::buffer::spare_capacity(&mut output)) {
                Ok(0) => *pipe = None,
                Ok(_) => self.ready.push_back(Message {
                    kind: *kind as u8,
                    call: 0,
                    body: output.into(),
                }),
                Err(_) => {}
            }
        }
    }

    fn write(&mut self) {
        while !self.unsent.is_empty() {
            let slices: Vec<_> =
                self.unsent.iter().take(2).map(|bytes| io::IoSlice::new(bytes)).collect();
            let mut written = match self.socket.try_write_vectored(&slices) {
                Ok(written) => written,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                // The child has gone, which reading will show.
                Err(_) => return self.unsent.clear(),
            };
            while let Some(front) = self.unsent.front_mut() {
                if written < front.len() {
                    front.advance(written);
                    break;
                }
                written -= front.len();
                self.unsent.pop_front();
            }
        }
    }
}

async fn has_output(pipe: Option<&Receiver>) {
    let Some(pipe) = pipe else { return std::future::pending().await };
    pipe.readable().await.ok();
    // The read that follows takes all that the pipe holds, so the next write is a new event.
    pipe.try_io(|| io::Result::<()>::Err(io::ErrorKind::WouldBlock.into())).ok();
}
