//! One sandbox's side of the host: its frames, its clocks and its files.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};
use wasmtime::error::Context;
use wasmtime::{Result, bail};

use super::super::journal::Tape;
use super::abi::{Answer, Args};
use super::call::Call;
use super::files::{Files, MAX_TRANSFER};
use super::handles::{INERT, ROOT, Resource, STDERR, STDIN, STDOUT};
use crate::{Fault, Frame, FrameKind, Usage};

/// Output that may pile up before the guest waits for the host to take it.
const MAX_QUEUED: usize = 64 << 10;
const FRAME_OVERHEAD: usize = 64;
const NANOS: u64 = 1_000_000_000;

/// What a call has to wait for.
pub(super) enum Progress {
    Done(Answer),
    /// The host to take the queued frames.
    Drain(Answer),
    Sleep(Duration, Answer),
    Reply,
}

/// It outlives any instance: a rollback throws the instance away.
pub(crate) struct Session {
    pub(crate) files: Files,
    pub(crate) tape: Tape,
    /// The reply that a tool call is waiting for.
    pub(crate) reply: Option<Bytes>,
    /// Held back until the guest has returned. Until then the request is not over.
    pub(crate) last_frame: Option<Frame>,
    /// Why the host trapped the guest.
    pub(crate) fault: Option<Fault>,
    pub(crate) usage: Usage,
    outbox: VecDeque<(FrameKind, Vec<u8>)>,
    queued: usize,
}

impl Session {
    pub(crate) fn new(files: Files) -> Self {
        Self {
            files,
            tape: Tape::default(),
            reply: None,
            last_frame: None,
            fault: None,
            usage: Usage::default(),
            outbox: VecDeque::new(),
            queued: 0,
        }
    }

    pub(crate) fn next_frame(&mut self) -> Option<Frame> {
        self.queued = 0;
        self.outbox.pop_front().map(|(kind, body)| Frame::new(kind, body))
    }

    /// Forgets all that an abandoned request left in flight.
    pub(crate) fn clear(&mut self) {
        self.outbox.clear();
        (self.reply, self.last_frame, self.fault) = (None, None, None);
    }

    pub(super) fn serve(&mut self, call: Call, args: &mut Args<'_>) -> Result<Progress> {
        let record = Answer::record();
        Ok(Progress::Done(match call {
            Call::Send => {
                let kind = args.u32().try_into().ok().and_then(FrameKind::from_kernel);
                let kind = kind
                    .filter(|&kind| kind != FrameKind::Call)
                    .context("it sent an unknown frame")?;
                args.u32();
                return Ok(self.send(kind, args.list(1)?, record));
            }
            Call::Ask => {
                self.send(FrameKind::Call, args.list(1)?, record);
                return Ok(Progress::Reply);
            }
            Call::Exit => bail!("it exited"),
            Call::EmptyList => record.list(Bytes::new(), 1),
            // `none` and `ok`.
            Call::NoTerminal | Call::StreamFlush => record.u8(0),
            Call::Stdin => Answer::scalar(STDIN),
            Call::Stdout => Answer::scalar(STDOUT),
            Call::Stderr => Answer::scalar(STDERR),
            Call::AlwaysReady => Answer::scalar(INERT),
            Call::NoNetwork => {
                const ACCESS_DENIED: u8 = 1;
                Answer::case(1, 4, record.u8(ACCESS_DENIED))
            }
            Call::RandomBytes => {
                let size = Some(args.u32() as usize).filter(|&size| size <= MAX_TRANSFER);
                let mut bytes = vec![0; size.context("it asked for too many random bytes")?];
                getrandom::fill(&mut bytes).map_err(|error| wasmtime::format_err!("{error}"))?;
                record.list(bytes, 1)
            }

            Call::Monotonic => Answer::scalar(monotonic()),
            Call::MonotonicResolution => Answer::scalar(1_u32),
            Call::WallClock => {
                let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
                record.u64(now.as_secs()).u32(now.subsec_nanos())
            }
            Call::WallClockResolution => record.u64(0).u32(1),
            Call::TimerAt | Call::TimerAfter => {
                let expiry = args.u64().saturating_add(if call == Call::TimerAfter {
                    monotonic()
                } else {
                    0
                });
                Answer::scalar(self.files.handles.insert(Resource::Timer(expiry))?)
            }
            Call::Block => return Ok(Progress::Sleep(self.time_left(args.u32()), record)),
            Call::Poll => {
                let (handles, _) = args.list(4)?.as_chunks();
                let waits = handles
                    .iter()
                    .take(1024)
                    .map(|&handle| self.time_left(u32::from_le_bytes(handle)));
                let waits: Vec<_> = waits.collect();
                let soonest = *waits.iter().min().context("it polled nothing")?;
                let ready = (0_u32..).zip(waits).filter(|(_, wait)| *wait == soonest);
                let ready: Vec<u8> = ready.flat_map(|(index, _)| index.to_le_bytes()).collect();
                return Ok(Progress::Sleep(soonest, record.list(ready, 4)));
            }

            Call::StreamRead => match self.read_stream(args.u32(), args.u64()) {
                Ok(Some(data)) => Answer::case(0, 4, record.list(data, 1)),
                Ok(None) => Answer::case(1, 4, record.u8(1)),
                Err(_) => stream_failure(),
            },
            Call::StreamRoom => Answer::case(0, 8, record.u64(MAX_TRANSFER as u64)),
            Call::StreamWrite => return self.write_stream(args.u32(), args.list(1)?),
            Call::Preopens => record.singleton(Answer::record().u32(ROOT).list("/", 1)),
            Call::Close => {
                self.files.handles.remove(args.u32());
                record
            }
            _ => self.files.serve(call, args),
        }))
    }

    fn send(&mut self, kind: FrameKind, body: &[u8], answer: Answer) -> Progress {
        match self.outbox.back_mut() {
            _ if kind.ends_request() => {
                self.last_frame = Some(Frame::new(kind, body.to_vec()));
                return Progress::Done(answer);
            }
            Some((last, text))
                if *last == kind && matches!(kind, FrameKind::Stdout | FrameKind::Stderr) =>
            {
                text.extend_from_slice(body);
            }
            _ => {
                self.outbox.push_back((kind, body.to_vec()));
                self.queued += FRAME_OVERHEAD;
            }
        }
        self.queued += body.len();
        if self.queued > MAX_QUEUED { Progress::Drain(answer) } else { Progress::Done(answer) }
    }

    /// `None` at the end of the stream.
    fn read_stream(&mut self, stream: u32, size: u64) -> io::Result<Option<Vec<u8>>> {
        if stream == STDIN {
            return Ok(None);
        }
        let (file, position) = self.advance(stream, 0)?;
        let data = self.files.read(file, size, position.unwrap_or_default())?;
        self.advance(stream, data.len())?;
        Ok((size == 0 || !data.is_empty()).then_some(data))
    }

    fn write_stream(&mut self, stream: u32, data: &[u8]) -> Result<Progress> {
        let ok = Answer::record().u8(0);
        let written = match stream {
            STDOUT => return Ok(self.send(FrameKind::Stdout, data, ok)),
            STDERR => return Ok(self.send(FrameKind::Stderr, data, ok)),
            _ => self
                .advance(stream, data.len())
                .and_then(|(file, at)| self.files.write(file, data, at)),
        };
        match written {
            Ok(()) => Ok(Progress::Done(ok)),
            // The guest's libc reports every stream error as "I/O error", which explains nothing.
            Err(error)
                if error.kind() == io::ErrorKind::StorageFull && error.raw_os_error().is_none() =>
            {
                self.fault = Some(Fault::WorkspaceFull);
                Err(error.into())
            }
            Err(_) => Ok(Progress::Done(stream_failure())),
        }
    }

    /// Moves a stream on. Returns its file, and its position before the move.
    fn advance(&mut self, stream: u32, size: usize) -> io::Result<(u32, Option<u64>)> {
        let Resource::Stream { file, position } = self.files.handles.get_mut(stream)? else {
            return Err(Errno::BADF.into());
        };
        let moved = position.map(|position| position.saturating_add(size as u64));
        Ok((*file, std::mem::replace(position, moved)))
    }

    fn time_left(&self, pollable: u32) -> Duration {
        match self.files.handles.get(pollable) {
            Ok(Resource::Timer(expiry)) => Duration::from_nanos(expiry.saturating_sub(monotonic())),
            _ => Duration::ZERO,
        }
    }
}

/// `err(last-operation-failed(error))`.
fn stream_failure() -> Answer {
    Answer::case(1, 4, Answer::record().u8(0).u32(INERT))
}

fn monotonic() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec.unsigned_abs() * NANOS + now.tv_nsec.unsigned_abs()
}
