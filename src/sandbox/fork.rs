//! Makes one sandbox from another.

use super::save::{Audience, Misfit};
use super::{Sandbox, Unsaveable, request};
use crate::{Backend, Config, Executor, Result, SandboxError, backend};

impl Sandbox {
    /// A new sandbox with the same variables, files, tools, settings and history.
    ///
    /// On Wasm it is a copy of the memory, so generators and closures go on. Elsewhere it gets
    /// what [`save`](Self::save) keeps, and anything else is an error. It has its own random
    /// numbers, unless the code has seeded them.
    pub async fn fork(&mut self) -> Result<Self> {
        self.fork_with(Unsaveable::Refuse).await
    }

    /// As [`fork`](Self::fork), with a choice about what cannot be copied.
    pub async fn fork_with(&mut self, unsaveable: Unsaveable) -> Result<Self> {
        self.make_ready().await?;
        let mut twin = match self.executor()?.fork(unsaveable == Unsaveable::Skip).await? {
            Some(executor) => self.adopt_copy(executor).await?,
            None => Box::pin(self.fork_by_saving(unsaveable)).await?,
        };
        *twin.audit = self.audit.fork();
        twin.known_tools = Some(twin.tools_request());
        twin.variables.clone_from(&self.variables);
        twin.loss_unreported = self.loss_unreported;
        Ok(twin)
    }

    /// A sandbox on a backend whose kernel is an exact copy of this one's.
    async fn adopt_copy(&mut self, executor: Executor) -> Result<Self> {
        let mut twin = self.relative(self.config().clone(), executor);
        twin.packages.clone_from(&self.packages);
        twin.blank = false;
        twin.offer_introduction()?;
        twin.call(request("reseed", [])).await?;
        Ok(twin)
    }

    async fn fork_by_saving(&mut self, unsaveable: Unsaveable) -> Result<Self> {
        let backend = Backend::named(self.backend).ok_or_else(|| {
            let advice = "use `snapshot`, and `resume` it on a new one";
            SandboxError::unavailable(format!("the {} backend cannot fork", self.backend), advice)
        })?;
        let mut saved = self.capture(unsaveable, Audience::SameClients).await?;
        saved.announce_skipped();
        let mut config = self.config().clone();
        config.e2b.sandbox_id = None;
        // Spares are kept by config, so `auto` stays if it has any.
        let named = if config.warm == 0 { backend } else { config.backend };
        let (executor, _) = backend::start(&Config { backend: named, ..config.clone() }).await?;
        let mut twin = self.relative(config, executor);
        for (set, _) in &self.packages {
            twin.add_package_set(set.clone()).await?;
        }
        twin.restore(&saved, Misfit::Refuse).await?;
        Ok(twin)
    }

    /// A sandbox with this one's tools, whose kernel has not been set up.
    fn relative(&self, config: Config, executor: Executor) -> Self {
        let mut relative = Self::new(config, executor, self.backend_reason.clone());
        relative.audit.tools.clone_from(&self.audit.tools);
        relative.tool_globals.clone_from(&self.tool_globals);
        relative.requirements.clone_from(&self.requirements);
        relative
    }
}
