//! Takes a sandbox's state out, and puts it into another.

use std::collections::BTreeMap;
use std::path::Path;

use bytes::Bytes;

use super::capture::Capture;
use super::report::NO_STATEMENT;
use super::requests::batch;
use super::{Sandbox, request};
use crate::saved::Manifest;
use crate::{Error, ErrorKind, Result, SandboxError, Saved, State, Value, config};

/// Saved variables go to a kernel in pieces.
const MIN_PIECE: usize = 256 << 10;
const MAX_PIECES: usize = 32;

/// What to do about a variable or a file that cannot be saved, such as a generator or a pipe.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unsaveable {
    /// Fail with [`SandboxError::Unsaveable`], which names each.
    Refuse,
    /// Leave it out.
    Skip,
}

impl Unsaveable {
    /// [`Skip`](Self::Skip) if `skip` is set.
    pub fn skip_if(skip: bool) -> Self {
        if skip { Self::Skip } else { Self::Refuse }
    }
}

/// What to do about saved variables that do not load.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Misfit {
    Refuse,
    /// Go on with the files alone, and tell the next step why.
    Announce,
}

/// Who a state is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Audience {
    Anyone,
    /// The same clients, whose handles therefore still mean what they did.
    SameClients,
    /// As that, for one of several kernels that share their files.
    SameClientsAndFiles,
}

impl Sandbox {
    /// Saves its variables, imports, functions, classes, packages and files, for
    /// [`SandboxBuilder::load`](crate::SandboxBuilder::load) on any backend.
    pub async fn save(&mut self, path: impl AsRef<Path>) -> Result<()> {
        Ok(self.snapshot(Unsaveable::Refuse).await?.write(path).await?)
    }

    /// As [`save`](Self::save), in memory.
    pub async fn snapshot(&mut self, unsaveable: Unsaveable) -> Result<Saved> {
        self.capture(unsaveable, Audience::Anyone).await
    }

    pub(crate) async fn capture(
        &mut self,
        unsaveable: Unsaveable,
        audience: Audience,
    ) -> Result<Saved> {
        let (skip, limit) = (unsaveable == Unsaveable::Skip, self.config.value_limit());
        // The reply holds a little more than the variables.
        let arguments =
            [skip.into(), (audience != Audience::Anyone).into(), (limit - (256 << 10)).into()];
        let body = self.call_on_loan(vec![request("save", arguments)]).await?;
        let (variables, manifest) = parse_state(&body, limit).ok_or_else(|| {
            SandboxError::unavailable(
                "the sandbox sent a state that makes no sense",
                "start a new one",
            )
        })?;
        let saved = self.complete(variables, manifest, audience).await?;
        if skip || saved.manifest.skipped.is_empty() {
            Ok(saved)
        } else {
            Err(SandboxError::Unsaveable(saved.manifest.skipped).into())
        }
    }

    /// A state without variables, for a sandbox whose own could not be saved for this reason.
    #[cfg(feature = "daemon")]
    pub(crate) async fn capture_files_alone(
        &mut self,
        audience: Audience,
        why: &str,
    ) -> Result<Saved> {
        let manifest = Manifest { steps: self.audit.steps, ..Manifest::default() };
        let mut saved = self.complete(Bytes::new(), manifest, audience).await?;
        saved
            .announce(&format!("all its variables are gone, since they could not be saved: {why}"));
        Ok(saved)
    }

    /// Returns the last answer.
    async fn call_on_loan(&mut self, requests: Vec<Bytes>) -> Result<Bytes> {
        self.make_ready().await?;
        self.take_loan().await?;
        let mut answer = Ok(Bytes::new());
        for request in requests {
            answer = self.call(request).await;
            if answer.is_err() {
                break;
            }
        }
        self.repay_loan(answer.as_ref().map_or(0, Bytes::len)).await?;
        answer
    }

    /// Pickling takes memory, and a kernel that is killed for it would lose what was to be saved.
    /// So it may have twice its limit meanwhile.
    pub(super) async fn take_loan(&mut self) -> Result<(), SandboxError> {
        self.lend(config::bytes(self.config.memory_mb)).await
    }

    /// Returns what has become of the variables meanwhile.
    pub(super) async fn repay_loan(&mut self, answer_size: usize) -> Result<State, SandboxError> {
        let mut state = State::Kept;
        if answer_size > config::bytes(self.config.memory_mb) / 100 {
            // A kernel has freed its last answer for certain only once it gives another.
            state = self.request(batch([].iter()), false, &mut Capture::new(0, None)).await?.state;
            self.loss_unreported |= state == State::Lost;
        }
        self.lend(0).await.map(|()| state)
    }

    async fn lend(&mut self, bytes: usize) -> Result<(), SandboxError> {
        // Should this be cut short, settling ends the loan.
        let was_unsettled = std::mem::replace(&mut self.unsettled, true);
        self.executor()?.lend_memory(bytes).await;
        self.unsettled = was_unsettled;
        Ok(())
    }

    /// Adds what the host knows, and the files.
    async fn complete(
        &mut self,
        variables: Bytes,
        mut manifest: Manifest,
        audience: Audience,
    ) -> Result<Saved> {
        manifest.packages = self.requirements.iter().cloned().collect();
        manifest.guard = self.audit.ledger();
        let mut saved = Saved { manifest, variables, contents: Vec::new() };
        if audience != Audience::SameClientsAndFiles {
            self.capture_files(&mut saved).await?;
        }
        Ok(saved)
    }

    /// Puts a state into a new sandbox that has its packages.
    pub(crate) async fn restore(&mut self, saved: &Saved, misfit: Misfit) -> Result<()> {
        if saved.variables.len() > self.config.value_limit() {
            let problem = "its variables are larger than `max_value_mb`".into();
            return Err(SandboxError::Unloadable(problem).into());
        }
        let loaded = async {
            self.restore_files(saved).await?;
            self.restore_variables(saved).await
        };
        let error = match loaded.await {
            Err(Error::Interpreter(error)) => error,
            loaded => return loaded,
        };
        let cause = error.message.trim_start_matches(NO_STATEMENT);
        // A machine that is too busy now may not be next time.
        if misfit == Misfit::Refuse || error.kind == ErrorKind::Timeout {
            return Err(SandboxError::Unloadable(cause.into()).into());
        }
        let mut rest = Saved { variables: Bytes::new(), ..saved.clone() };
        rest.announce(&format!("all its variables are gone, since they did not load: {cause}"));
        self.replace_kernel().await?;
        self.restore_variables(&rest).await
    }

    async fn restore_variables(&mut self, saved: &Saved) -> Result<()> {
        let Manifest { steps, announcement, seeded, guard, .. } = &saved.manifest;
        let seeded = serde_json::Value::from(seeded.clone()).into();
        let load = request("load", [(*steps).into(), announcement.into(), seeded]);
        // Each hop copies a request, and a Wasm memory never shrinks again.
        let pieces = saved.variables.chunks(MIN_PIECE.max(saved.variables.len() / MAX_PIECES));
        let pieces =
            pieces.map(|piece| request("stage", [saved.variables.slice_ref(piece).into()]));
        self.call_on_loan(pieces.chain([load]).collect()).await?;
        self.audit.steps = *steps;
        self.audit.set_ledger(guard.clone());
        Ok(())
    }
}

/// The kernel's answer to `save`.
fn parse_state(body: &Bytes, limit: usize) -> Option<(Bytes, Manifest)> {
    let Value::Tuple(parts) = Value::decode(body, limit).ok()? else { return None };
    let [variables, skipped, rest] = parts.try_into().ok()?;
    let skipped: BTreeMap<String, String> = skipped.to_serde().ok()?;
    let variables = match variables {
        Value::Bytes(variables) => *variables,
        _ if !skipped.is_empty() => Bytes::new(),
        _ => return None,
    };
    // Through text, so that nothing is saved that is nested too deeply to be read again.
    let (steps, announcement, seeded): (u32, _, _) = serde_json::from_str(&rest.to_json()).ok()?;
    let (steps, variables_size) = (steps.into(), variables.len());
    Some((
        variables,
        Manifest { skipped, steps, announcement, seeded, variables_size, ..Manifest::default() },
    ))
}
