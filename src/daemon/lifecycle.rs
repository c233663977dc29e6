//! How sandboxes come into the daemon, and leave it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::http::StatusCode;
use chrono::{DateTime, Utc};

use super::Daemon;
use super::config::Template;
use super::error::{ApiError, Reply};
use super::hosted::{Hosted, Stillness};
use super::image::Image;
use super::kernel::unknown_client;
use super::record::Record;
use super::tenant::{Share, Tenant};
use crate::sandbox::relay::Misfit;
use crate::{Config, SandboxBuilder, Unsaveable, backend};

/// Why a sandbox goes to the store.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reason {
    /// Its client asked, and can be told what stands in the way.
    Pause,
    /// Its time is up, and it asked to be paused then.
    Timeout,
    /// This replica is stopping. To its client it goes on running.
    Drain,
}

impl Daemon {
    /// Starts a sandbox: a new one, or the one whose saves these are.
    pub(super) async fn start(
        &self,
        tenant: Arc<Tenant>,
        image: Image,
        generation: u64,
    ) -> Reply<Arc<Hosted>> {
        let (Image { record, saves }, began) = (image, Utc::now());
        let template = self.template(&record.template)?;
        let mut config = record.asked.apply(&template.config);
        let shares = take_shares(&tenant, &config)?;
        // Spares have the template's settings, and no others.
        let warm = if config == template.config { config.warm } else { 0 };
        config.env = record.env.clone().into_iter().chain(config.env).collect();
        config.validate()?;
        let (executor, _) = backend::start(&Config { warm, ..config.clone() }).await?;
        let sandbox =
            SandboxBuilder::new(Config { warm: 0, ..config }).open(Some(executor)).await?;

        let contexts = record.contexts.clone();
        let hosted = Hosted::new(record, (Arc::clone(&tenant), template), sandbox, shares)?;
        hosted.generation.store(generation, Ordering::Relaxed);
        if saves.is_empty() {
            return self.adopt(hosted, began, Ok(())).await;
        }
        let restoring = Arc::clone(&hosted);
        let restored = tenant.spawn(async move {
            restoring.install(saves[0].packages()).await?;
            // A snapshot can be refused. A sandbox that is refused could never be used again.
            let misfit = if generation > 0 { Misfit::Announce } else { Misfit::Refuse };
            restoring.main.turn().await?.sandbox.restore(&saves[0], misfit).await?;
            for (context, saved) in contexts.into_iter().zip(&saves).skip(1) {
                restoring.add_context(context, Some((saved, misfit))).await?;
            }
            Ok(())
        });
        let patience = std::time::Duration::from_mins(5);
        let restored = tokio::time::timeout(patience, restored).await;
        let restored =
            restored.unwrap_or_else(|_| Err(ApiError::invalid("restoring it takes too long")));
        self.adopt(hosted, began, restored.flatten()).await
    }

    pub(super) fn template(&self, name: &str) -> Reply<Arc<Template>> {
        self.templates.get(name).ok_or_else(|| {
            let message = format!(
                "the template {name:.100?} was not found; there is: {}",
                self.templates.names()
            );
            ApiError::new(StatusCode::NOT_FOUND, &message)
        })
    }

    /// A copy of a sandbox. On Wasm, its main context is exact.
    pub(super) async fn fork(
        &self,
        parent: &Hosted,
        stillness: &Stillness,
        end_at: DateTime<Utc>,
        unsaveable: Unsaveable,
    ) -> Reply<Arc<Hosted>> {
        let (shares, began) = (take_shares(&parent.tenant, &parent.config)?, Utc::now());
        let Image { record, saves } = parent.capture(stillness, 1, unsaveable).await?;
        let mut turn = parent.main.turn().await?;
        let stop = turn.stop.clone();
        let twin = stop.run_until_cancelled(turn.sandbox.fork_with(unsaveable)).await;
        let twin = twin.ok_or_else(|| parent.stopped())??;
        // Only an exact copy has the settings and tools of the parent's last client.
        let introduction = parent.handles.can_roll_back.then(|| turn.introduction.clone());

        let contexts = record.contexts.clone();
        let record = Record { id: self.new_id(), started_at: Utc::now(), end_at, ..record };
        let owners = (Arc::clone(&parent.tenant), Arc::clone(&parent.template));
        let hosted = Hosted::new(record, owners, twin, shares)?;
        let completed = async {
            hosted.main.turn().await?.introduction = introduction.unwrap_or_else(unknown_client);
            for (context, saved) in contexts.into_iter().skip(1).zip(&saves) {
                hosted.add_context(context, Some((saved, Misfit::Refuse))).await?;
            }
            Ok(())
        };
        let completed = completed.await;
        self.adopt(hosted, began, completed).await
    }

    /// Puts a sandbox into service, if it was `completed`.
    async fn adopt(
        &self,
        hosted: Arc<Hosted>,
        began: DateTime<Utc>,
        completed: Reply<()>,
    ) -> Reply<Arc<Hosted>> {
        // The time that it took to start is not part of its life.
        hosted.record.lock().end_at += Utc::now() - began;
        let adopted = completed.and_then(|()| {
            let mut sandboxes = self.sandboxes.lock();
            // Under the lock, so that a drain which has found no sandbox will find none later.
            if self.draining.is_cancelled() {
                return Err(ApiError::new(ApiError::MOVED, "the daemon is stopping"));
            }
            sandboxes.insert(hosted.id.clone(), Arc::clone(&hosted));
            Ok(())
        });
        if let Err(error) = adopted {
            hosted.close(error.clone()).await;
            return Err(error);
        }
        self.metrics.sandbox("started");
        tracing::info!(
            id = hosted.id,
            tenant = hosted.tenant.name,
            template = hosted.template.name,
            "started"
        );
        Ok(hosted)
    }

    /// `event` is `killed`, `expired` or the like.
    pub(super) async fn end(&self, hosted: &Arc<Hosted>, event: &'static str) {
        if hosted.is_in_store() && hosted.fate().is_none() {
            self.store.doom(&hosted.id);
        }
        if self.remove(hosted, ApiError::dead(&format!("it was {event}")), event).await {
            self.store.do_chore(&hosted.id).await;
        }
    }

    /// Moves a sandbox to the store. If that fails, it goes on running here.
    pub(super) async fn suspend(
        &self,
        hosted: &Arc<Hosted>,
        stillness: Stillness,
        reason: Reason,
    ) -> Reply<()> {
        let was_renewed = hosted.record.lock().end_at > Utc::now();
        if reason == Reason::Timeout && was_renewed && !self.draining.is_cancelled() {
            return Ok(());
        }
        let unsaveable = hosted.record.lock().unsaveable();
        let mut image = match reason {
            Reason::Pause => hosted.capture(&stillness, 0, unsaveable).await?,
            Reason::Timeout | Reason::Drain => hosted.rescue(&stillness).await?,
        };
        image.record.paused = reason != Reason::Drain;

        let lock = self.store.lock(&hosted.id).await;
        let generation = hosted.generation.fetch_add(1, Ordering::Relaxed) + 1;
        let mut stored = self.store.put(image, generation).await;
        if let Some(fate) = hosted.fate() {
            // A kill that came meanwhile stands.
            self.store.doom(&hosted.id);
            stored = Err(fate.clone());
        } else if stored.is_ok() {
            hosted.tenant.saves.fetch_add(1, Ordering::Relaxed);
            self.store.release_later(&hosted.id, generation);
            let moved = ApiError::new(ApiError::MOVED, "the sandbox has been saved");
            self.remove(hosted, moved, "saved").await;
        }
        drop(lock);
        self.store.do_chore(&hosted.id).await;
        stored
    }

    async fn remove(&self, hosted: &Arc<Hosted>, fate: ApiError, event: &'static str) -> bool {
        {
            let mut sandboxes = self.sandboxes.lock();
            if sandboxes.get(&hosted.id).is_some_and(|current| Arc::ptr_eq(current, hosted)) {
                sandboxes.remove(&hosted.id);
            }
        }
        let was_running = hosted.close(fate).await;
        if was_running {
            self.metrics.sandbox(event);
            tracing::info!(id = hosted.id, tenant = hosted.tenant.name, "{event}");
        }
        was_running
    }
}

fn take_shares(tenant: &Tenant, config: &Config) -> Reply<[Share; 2]> {
    Ok([tenant.sandboxes.take(1)?, tenant.memory_mb.take(config.memory_mb as usize)?])
}
