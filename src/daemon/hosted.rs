//! A sandbox that is running in this daemon.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};
use tokio_util::sync::CancellationToken;

use super::command::Command;
use super::config::Template;
use super::error::{ApiError, Reply};
use super::kernel::{HOME, Kernel, Turn, inside_home};
use super::record::{ContextRecord, Record};
use super::tenant::{Quota, Share, Tenant};
use crate::sandbox::relay::{Handles, Installed, Misfit};
use crate::{Backend, Config, Sandbox, Saved, Workspace};

/// Contexts and running commands together.
const MAX_KERNELS: usize = 32;

pub(super) struct Hosted {
    pub(super) id: String,
    pub(super) tenant: Arc<Tenant>,
    pub(super) template: Arc<Template>,
    pub(super) config: Config,
    pub(super) record: Mutex<Record>,
    pub(super) workspace: Arc<dyn Workspace>,
    pub(super) handles: Handles,
    pub(super) main: Arc<Kernel>,
    /// The contexts besides the main one.
    pub(super) contexts: Mutex<Vec<Arc<Kernel>>>,
    /// The kernels that run commands, each with whether it is doing so now.
    pub(super) shells: Mutex<Vec<(Arc<Kernel>, bool)>>,
    pub(super) commands: Mutex<BTreeMap<u32, Arc<Command>>>,
    pub(super) installed: Mutex<Installed>,
    /// The processor time at its last reading, and when that was.
    pub(super) last_reading: Mutex<(Duration, Instant)>,
    /// The number of its last save, or zero if the store has nothing of it.
    pub(super) generation: AtomicU64,
    pub(super) is_expiring: AtomicBool,
    more_kernels: Arc<Quota>,
    /// A step may need file calls to finish, so the two are shut out one after the other.
    steps: Arc<RwLock<()>>,
    calls: Arc<RwLock<()>>,
    /// What a request for it is told from now on.
    fate: OnceLock<ApiError>,
    pub(super) gone: CancellationToken,
    place: Mutex<Option<Share>>,
}

/// Leave to use a sandbox, which is not saved or moved meanwhile.
pub(super) type Pass = OwnedRwLockReadGuard<()>;

/// A sandbox in which nothing runs and no file changes.
pub(super) struct Stillness(
    #[expect(dead_code, reason = "they are only held")] [OwnedRwLockWriteGuard<()>; 2],
);

impl Hosted {
    pub(super) fn new(
        mut record: Record,
        (tenant, template): (Arc<Tenant>, Arc<Template>),
        mut sandbox: Sandbox,
        [place, memory]: [Share; 2],
    ) -> Reply<Arc<Self>> {
        let config = sandbox.config().clone();
        (record.memory_mb, record.disk_mb) = (config.memory_mb, config.workspace_mb);
        (record.network, record.paused) = (config.network, false);
        let main = std::mem::take(&mut record.contexts).into_iter().next();
        let main = main.unwrap_or(ContextRecord {
            id: "default".into(),
            cwd: HOME.into(),
            ..Default::default()
        });
        Ok(Arc::new(Self {
            id: record.id.clone(),
            tenant,
            template,
            config,
            record: record.into(),
            workspace: sandbox.workspace(),
            handles: sandbox.handles()?,
            installed: sandbox.installed().into(),
            main: Kernel::new(main, sandbox, vec![memory])?,
            contexts: Mutex::default(),
            shells: Mutex::default(),
            commands: Mutex::default(),
            last_reading: (Duration::ZERO, Instant::now()).into(),
            generation: 0.into(),
            is_expiring: false.into(),
            more_kernels: Quota::new("a sandbox", "more contexts and commands", MAX_KERNELS - 1),
            steps: Arc::default(),
            calls: Arc::default(),
            fate: OnceLock::new(),
            gone: CancellationToken::new(),
            place: Some(place).into(),
        }))
    }

    /// Whether its code finds its temporary files at `/tmp`.
    pub(super) fn has_tmp(&self) -> bool {
        self.config.backend != Backend::Local
    }

    pub(super) fn fate(&self) -> Option<&ApiError> {
        self.fate.get()
    }

    pub(super) async fn admit_step(&self) -> Reply<Pass> {
        self.admit(&self.steps).await
    }

    pub(super) async fn admit_call(&self) -> Reply<Pass> {
        self.admit(&self.calls).await
    }

    async fn admit(&self, gate: &Arc<RwLock<()>>) -> Reply<Pass> {
        let pass = Arc::clone(gate).read_owned().await;
        self.fate().cloned().map_or(Ok(pass), Err)
    }

    /// Lets the steps finish that have been admitted, and stops any that take longer than this.
    pub(super) async fn still(&self, patience: Duration) -> Reply<Stillness> {
        let mut steps = std::pin::pin!(Arc::clone(&self.steps).write_owned());
        let mut patience = patience;
        let steps = loop {
            if let Ok(steps) = tokio::time::timeout(patience, &mut steps).await {
                break steps;
            }
            self.kernels().iter().for_each(|kernel| kernel.stop_turns());
            patience = Duration::from_millis(100);
        };
        let calls = Arc::clone(&self.calls).write_owned().await;
        self.fate().cloned().map_or(Ok(Stillness([steps, calls])), Err)
    }

    /// Its contexts, the main one first.
    pub(super) fn kernels(&self) -> Vec<Arc<Kernel>> {
        [&self.main].into_iter().chain(&*self.contexts.lock()).cloned().collect()
    }

    /// Starts a kernel on its files. The caller puts it where [`close`](Self::close) finds it.
    pub(super) async fn start_kernel(
        &self,
        record: ContextRecord,
        config: Config,
    ) -> Reply<Arc<Kernel>> {
        let place = self.more_kernels.take(1)?;
        let memory = self.tenant.memory_mb.take(self.config.memory_mb as usize)?;
        let siblings = self
            .handles
            .siblings
            .as_deref()
            .ok_or_else(|| ApiError::unsupported("a second kernel"))?;
        let mut sandbox = Sandbox::sibling(siblings, config).await?;
        if record.cwd != HOME {
            sandbox.enter(inside_home(&record.cwd)).await?;
        }
        Kernel::new(record, sandbox, vec![place, memory])
    }

    /// Starts a context, from a save if it has one.
    pub(super) async fn add_context(
        &self,
        record: ContextRecord,
        saved: Option<(&Saved, Misfit)>,
    ) -> Reply<Arc<Kernel>> {
        let kernel = self.start_kernel(record, self.config.clone()).await?;
        self.contexts.lock().push(Arc::clone(&kernel));
        let prepared = async {
            let mut turn = self.turn(&kernel, &[]).await?;
            if let Some((saved, misfit)) = saved {
                turn.sandbox.restore(saved, misfit).await?;
            }
            self.fate().cloned().map_or(Ok(()), Err)
        };
        if let Err(error) = prepared.await {
            self.remove_context(&kernel).await;
            return Err(error);
        }
        Ok(kernel)
    }

    pub(super) async fn remove_context(&self, kernel: &Arc<Kernel>) {
        self.contexts.lock().retain(|each| !Arc::ptr_eq(each, kernel));
        kernel.close().await;
    }

    /// A turn at a kernel that has all the sandbox's packages, and a client's introduction.
    pub(super) async fn turn(
        &self,
        kernel: &Arc<Kernel>,
        introduction: &[bytes::Bytes],
    ) -> Reply<Turn> {
        let mut turn = kernel.turn().await?;
        self.prepare(&mut turn, introduction).await.map(|()| turn)
    }

    pub(super) async fn prepare(
        &self,
        turn: &mut Turn,
        introduction: &[bytes::Bytes],
    ) -> Reply<()> {
        let (sets, stop) = (self.installed.lock().sets.clone(), turn.stop.clone());
        let prepared = stop.run_until_cancelled(async {
            turn.sandbox.catch_up(&sets).await?;
            turn.introduce(introduction).await
        });
        Ok(prepared.await.ok_or_else(|| self.stopped())??)
    }

    /// Why a turn was stopped.
    pub(super) fn stopped(&self) -> ApiError {
        self.fate().filter(|fate| fate.status != ApiError::MOVED).cloned().unwrap_or_else(|| {
            ApiError::unavailable(
                "the step was stopped: its context was restarted, or its sandbox saved",
            )
        })
    }

    /// Installs packages for all its contexts, if the template allows them.
    pub(super) async fn install(&self, requirements: &[String]) -> Reply<()> {
        self.template.check_install(requirements).map_err(ApiError::invalid)?;
        let installed = self.installed.lock().requirements.clone();
        let new: Vec<_> = requirements.iter().filter(|each| !installed.contains(*each)).collect();
        if !new.is_empty() {
            let mut turn = self.main.turn().await?;
            let done = self.gone.run_until_cancelled(turn.sandbox.install_packages(new)).await;
            done.ok_or_else(|| self.stopped())?.map_err(ApiError::invalid)?;
            *self.installed.lock() = turn.sandbox.installed();
        }
        Ok(())
    }

    /// Ends it. Requests for it get `fate` from now on. Returns whether it was still running.
    pub(super) async fn close(&self, fate: ApiError) -> bool {
        if self.fate.set(fate).is_err() {
            return false;
        }
        self.place.lock().take();
        self.gone.cancel();
        let kernels = [self.kernels(), self.take_shells()].concat();
        for kernel in &kernels {
            kernel.stop_turns();
        }
        // The main one owns the files, so it goes last.
        for kernel in kernels.iter().rev() {
            kernel.close().await;
        }
        true
    }

    pub(super) fn take_shells(&self) -> Vec<Arc<Kernel>> {
        self.shells.lock().drain(..).map(|(kernel, _)| kernel).collect()
    }

    pub(super) fn is_in_store(&self) -> bool {
        self.generation.load(Ordering::Relaxed) > 0
    }
}
