//! Takes the state of all of a sandbox's contexts.

use std::sync::Arc;

use super::error::{ApiError, Reply};
use super::hosted::{Hosted, Stillness};
use super::kernel::Kernel;
use super::record::Record;
use crate::sandbox::relay::{Audience, SAVE_TIMEOUT};
use crate::{Error, SandboxError, Saved, Unsaveable};

/// The metadata with which a client of E2B's SDK asks to skip what cannot be saved.
pub(super) const SKIP_LABEL: &str = "skip_unsaveable";

/// A sandbox's record and the saves of its contexts, in the same order.
pub(super) struct Image {
    pub(super) record: Record,
    pub(super) saves: Vec<Saved>,
}

impl Hosted {
    /// Saves its contexts, from the `first` on. What is skipped is told to each one's next step.
    pub(super) async fn capture(
        &self,
        _: &Stillness,
        first: usize,
        unsaveable: Unsaveable,
    ) -> Reply<Image> {
        let (commands, mut saves) = (self.commands.lock().len(), Vec::new());
        for kernel in &self.kernels()[first..] {
            saves.push(self.capture_context(kernel, unsaveable).await?);
        }
        Ok(self.image(saves, if first == 0 { commands } else { 0 }))
    }

    /// Saves all that it can, for when nobody could be told what stands in the way.
    pub(super) async fn rescue(&self, _: &Stillness) -> Reply<Image> {
        let (commands, mut saves) = (self.commands.lock().len(), Vec::new());
        // They could change the files meanwhile.
        for shell in self.take_shells() {
            shell.close().await;
        }
        for kernel in self.kernels() {
            saves.push(match self.capture_context(&kernel, Unsaveable::Skip).await {
                Err(error) if error.status.is_client_error() => {
                    let (audience, mut turn) = (self.audience(&kernel), kernel.turn().await?);
                    turn.sandbox.capture_files_alone(audience, &error.message).await?
                }
                saved => saved?,
            });
        }
        Ok(self.image(saves, commands))
    }

    async fn capture_context(&self, kernel: &Arc<Kernel>, unsaveable: Unsaveable) -> Reply<Saved> {
        let mut turn = kernel.turn().await?;
        let capture = turn.sandbox.capture(unsaveable, self.audience(kernel));
        let saved = tokio::time::timeout(SAVE_TIMEOUT, capture);
        let saved = self.gone.run_until_cancelled(saved).await.ok_or_else(|| self.stopped())?;
        turn.sandbox.settle().await?;
        match saved.map_err(|_| ApiError::invalid("saving its variables takes too long"))? {
            Err(Error::Sandbox(error @ SandboxError::Unsaveable(_))) => {
                Err(ApiError::invalid(format!("{error} with the metadata {SKIP_LABEL}=true")))
            }
            saved => Ok(saved?),
        }
    }

    /// The files go with the main context.
    fn audience(&self, kernel: &Kernel) -> Audience {
        if kernel.id == self.main.id {
            Audience::SameClients
        } else {
            Audience::SameClientsAndFiles
        }
    }

    fn image(&self, mut saves: Vec<Saved>, ended_commands: usize) -> Image {
        saves.iter_mut().for_each(Saved::announce_skipped);
        if let Some(main) = saves.first_mut().filter(|_| ended_commands > 0) {
            main.announce("its running commands were ended");
        }
        let contexts = self.kernels().iter().map(|kernel| kernel.record()).collect();
        Image { record: Record { contexts, ..self.record.lock().clone() }, saves }
    }
}
