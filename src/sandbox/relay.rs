//! What the daemon needs of a sandbox: to run a client's own requests, and more kernels beside it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::mpsc;

use super::Sandbox;
use super::clock::{Alarm, Clock};
use super::exchange::{Ending, TIME_SLICE};
use super::report::Failure;
use super::requests::{configure_request, is_call_of, request, tools_request};
pub(crate) use super::save::{Audience, Misfit};
use crate::executor::GRACE;
use crate::packages::PackageSet;
use crate::{
    Config, Executor, Fault, Frame, FrameKind, Meter, Result, SandboxError, Siblings, State,
    Workspace, config,
};

/// A client keeps the same deadlines, and words the error better if it is the first to act.
const SLACK: Duration = Duration::from_millis(500);

/// Saving runs the code's own `__reduce__` methods, which may never return.
pub(crate) const SAVE_TIMEOUT: Duration = Duration::from_mins(1);

/// The client whose request is running.
pub(crate) struct Peer<'a, Message> {
    pub(crate) frames: &'a mpsc::Sender<Message>,
    /// Its replies to tool calls. `None` asks for an interrupt, and so does the channel's end.
    pub(crate) replies: &'a mut mpsc::Receiver<Option<Frame>>,
}

/// What can be used of a sandbox while it is busy.
pub(crate) struct Handles {
    pub(crate) temp_folder: Option<Arc<dyn Workspace>>,
    pub(crate) siblings: Option<Arc<dyn Siblings>>,
    pub(crate) meter: Option<Arc<dyn Meter>>,
    pub(crate) can_roll_back: bool,
}

/// The packages of a sandbox, for the other kernels that share its files.
#[derive(Clone, Default)]
pub(crate) struct Installed {
    pub(crate) sets: Vec<Arc<PackageSet>>,
    pub(crate) requirements: BTreeSet<String>,
}

impl Sandbox {
    /// Runs a request that a client made, within this sandbox's deadlines. Returns the frame or
    /// the fault that ended it.
    pub(crate) async fn relay(
        &mut self,
        request: Bytes,
        peer: Peer<'_, impl From<Frame>>,
    ) -> Result<(Result<Frame, Fault>, State), SandboxError> {
        self.make_ready().await?;
        let mut timeouts = [self.config.timeout, self.config.wall_timeout].map(config::duration);
        let is_on_loan = is_call_of(&request, "save") || is_call_of(&request, "load");
        if is_on_loan {
            self.take_loan().await?;
            // Or a client could keep the loan for good.
            timeouts = [SAVE_TIMEOUT; 2];
        }
        self.unsettled = true;
        let executor = self.executor.as_mut().ok_or(SandboxError::Closed)?;
        let mut overran = false;
        let last = pass_frames(executor, timeouts, request, peer, &mut overran).await;
        let ending = match &last {
            Ok(frame) if frame.kind == FrameKind::Done => Ending::Done(Bytes::new()),
            Ok(frame) => Failure::parse(&frame.body).map_or_else(Ending::Fault, Ending::Failed),
            Err(fault) => Ending::Fault(fault.clone()),
        };
        let mut state = self.conclude(&ending).await?;
        // For whoever runs the next cell.
        self.loss_unreported |= state == State::Lost;
        let answer_size = last.as_ref().map_or(0, |frame| frame.body.len());
        if is_on_loan && self.repay_loan(answer_size).await? == State::Lost {
            state = State::Lost;
        }
        // An interrupted step ends as if it had run to its end, and the client did not ask for this.
        Ok((
            last.and_then(|frame| if overran { Err(Fault::Interrupted) } else { Ok(frame) }),
            state,
        ))
    }

    /// Gives the kernel a client's settings and tools, or with no requests its own again.
    pub(crate) async fn introduce(&mut self, requests: &[Bytes]) -> Result<()> {
        let config = Config { env: [].into(), ..self.config().clone() };
        let own =
            [configure_request(&config), tools_request(&self.tool_globals, &self.audit.tools)];
        for request in if requests.is_empty() { &own } else { requests } {
            self.call(request.clone()).await?;
        }
        Ok(())
    }

    /// Changes the working folder of the kernel, and of any that replaces it.
    pub(crate) async fn enter(&mut self, folder: &str) -> Result<()> {
        let enter = request("enter", [folder.into()]);
        self.call(enter.clone()).await?;
        self.folder = Some(enter);
        Ok(())
    }

    /// Replaces the kernel by a new one. The files and the packages stay.
    pub(crate) async fn restart(&mut self) -> Result<(), SandboxError> {
        self.replace_kernel().await?;
        self.restarts += 1;
        self.make_ready().await
    }

    pub(crate) fn steps(&self) -> u64 {
        self.audit.steps
    }

    pub(crate) fn restarts(&self) -> u64 {
        self.restarts
    }

    pub(crate) fn handles(&mut self) -> Result<Handles, SandboxError> {
        let executor = self.executor()?;
        Ok(Handles {
            temp_folder: executor.temp_folder(),
            siblings: executor.siblings(),
            meter: executor.meter(),
            can_roll_back: executor.can_roll_back(),
        })
    }

    pub(crate) fn installed(&self) -> Installed {
        let sets = self.packages.iter().map(|(set, _)| Arc::clone(set)).collect();
        Installed { sets, requirements: self.requirements.clone() }
    }

    /// Adds the packages that the first kernel of its sandbox has, and it has not.
    pub(crate) async fn catch_up(&mut self, sets: &[Arc<PackageSet>]) -> Result<()> {
        for set in sets.iter().skip(self.packages.len()) {
            let add = self.add_package_set(Arc::clone(set)).await?;
            self.call(add).await?;
        }
        Ok(())
    }

    /// Another kernel on a sandbox's files.
    pub(crate) async fn sibling(
        siblings: &dyn Siblings,
        config: Config,
    ) -> Result<Self, SandboxError> {
        let mut sibling = Self::new(config, siblings.start().await?, String::new());
        sibling.make_ready().await?;
        Ok(sibling)
    }
}

async fn pass_frames(
    executor: &mut Executor,
    [timeout, wall_timeout]: [Duration; 2],
    request: Bytes,
    Peer { frames, replies }: Peer<'_, impl From<Frame>>,
    overran: &mut bool,
) -> Result<Frame, Fault> {
    executor.send(Frame::new(FrameKind::Request, request)).await?;
    let mut clock = Clock::start(timeout + SLACK, wall_timeout + SLACK);
    let (mut awaited, mut abandon_at, mut slice_end) = (0_usize, None, Instant::now() + TIME_SLICE);
    let mut alarm = Alarm::default();
    loop {
        if Instant::now() >= slice_end {
            tokio::task::yield_now().await;
            slice_end = Instant::now() + TIME_SLICE;
        }
        let deadline = abandon_at.unwrap_or(clock.next_deadline().0);
        // A client that does not read holds the kernel up, and nothing piles up here.
        let next = async { (frames.reserve().await, executor.receive().await) };
        tokio::select! {
            biased;
            () = async {}, if Instant::now() >= deadline => {}
            reply = replies.recv(), if abandon_at.is_none() => if let Some(reply) = reply.flatten() {
                if let Some(left) = awaited.checked_sub(1) {
                    awaited = left;
                    executor.send(reply).await?;
                }
                if awaited == 0 {
                    clock.resume();
                }
                continue;
            },
            (room, frame) = next => {
                let frame = frame?;
                if frame.kind.ends_request() {
                    return Ok(frame);
                } else if frame.kind == FrameKind::Call {
                    awaited += 1;
                    clock.pause();
                }
                if let Ok(room) = room {
                    room.send(frame.into());
                }
                continue;
            }
            () = alarm.by(deadline) => if Instant::now() < deadline {
                continue;
            },
        }
        if abandon_at.replace(Instant::now() + GRACE).is_some() {
            return Err(Fault::Interrupted);
        }
        *overran = Instant::now() >= deadline;
        executor.interrupt();
    }
}
