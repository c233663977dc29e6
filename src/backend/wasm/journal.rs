//! Rollback without a copy of the memory after every step.
//!
//! The guest is deterministic but for what the host tells it. So its state is a checkpoint, plus
//! the requests since then with the answers that their host calls got. A replay has no effects:
//! no tool runs and no file is touched. A new checkpoint is taken once it is cheaper than the work
//! that it saves, which bounds both its overhead and the time that a replay takes.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use wasmtime::{Result, bail};

use super::checkpoint::Checkpoint;
use super::host::{Answer, Call};

/// What is always worth replaying, or keeping in order to replay.
const MIN_REPLAY_TIME: Duration = Duration::from_millis(20);
const MIN_JOURNAL_BYTES: usize = 256 << 10;
/// Replay time allowed per MiB of heap: about four times what a checkpoint of it costs.
const REPLAY_TIME_PER_MIB: Duration = Duration::from_millis(2);

#[derive(Default)]
pub(super) struct Journal {
    pub(super) checkpoint: Checkpoint,
    pub(super) entries: Vec<Entry>,
    /// The most recent request. It is left out of a rollback.
    pub(super) latest: Option<Entry>,
    busy: Duration,
    bytes: usize,
}

#[derive(Clone)]
pub(super) struct Entry {
    pub(super) request: Bytes,
    pub(super) tape: Tape,
    /// Time spent running the guest.
    pub(super) busy: Duration,
}

impl Journal {
    /// Accepts the latest request. Returns whether it is time for a checkpoint.
    pub(super) fn commit(&mut self, heap: usize) -> bool {
        let Some(entry) = self.latest.take() else { return false };
        self.busy += entry.busy;
        self.bytes =
            self.bytes.saturating_add(entry.tape.size() + entry.request.len() + size_of::<Entry>());
        let replayable = matches!(entry.tape, Tape::Recording { .. });
        self.entries.push(entry);
        let heap_mib = u32::try_from(heap >> 20).unwrap_or(u32::MAX);
        !replayable
            || self.busy > MIN_REPLAY_TIME + REPLAY_TIME_PER_MIB * heap_mib
            || self.bytes > byte_budget(heap)
    }

    /// Replaces all that it holds by a checkpoint of `memory`.
    pub(super) fn restart_from(&mut self, memory: &[u8], image: &[u8]) {
        let checkpoint = std::mem::take(&mut self.checkpoint).updated(memory, image);
        *self = Self { checkpoint, ..Self::default() };
    }

    /// A replay that takes longer than this has gone astray.
    pub(super) fn replay_limit(&self) -> Duration {
        self.busy * 20 + Duration::from_secs(30)
    }
}

fn byte_budget(heap: usize) -> usize {
    MIN_JOURNAL_BYTES + heap / 4
}

/// The answers to one request's host calls.
#[derive(Clone, Default)]
pub(super) enum Tape {
    /// Not recording, or there was too much to record.
    #[default]
    Off,
    Recording {
        answers: VecDeque<(Call, Answer)>,
        size: usize,
        limit: usize,
    },
    Replaying(VecDeque<(Call, Answer)>),
}

impl Tape {
    pub(super) fn recording(heap: usize) -> Self {
        Self::Recording { answers: VecDeque::new(), size: 0, limit: byte_budget(heap) }
    }

    pub(super) fn rewound(self) -> Self {
        match self {
            Self::Recording { answers, .. } => Self::Replaying(answers),
            other => other,
        }
    }

    pub(super) fn record(&mut self, call: Call, answer: &Answer) {
        // Sending a frame tells the guest nothing.
        if let Self::Recording { answers, size, limit } = self
            && call != Call::Send
        {
            *size += answer.size();
            if size > limit {
                *self = Self::Off;
            } else {
                answers.push_back((call, answer.clone()));
            }
        }
    }

    /// During a replay, the answer that this call got the first time.
    pub(super) fn replay(&mut self, call: Call) -> Result<Option<Answer>> {
        let Self::Replaying(answers) = self else { return Ok(None) };
        if call == Call::Send {
            return Ok(Some(Answer::default()));
        }
        match answers.pop_front() {
            Some((recorded, answer)) if recorded == call => Ok(Some(answer)),
            _ => bail!("the replay took another path"),
        }
    }

    fn size(&self) -> usize {
        if let Self::Recording { size, .. } = self { *size } else { 0 }
    }
}
