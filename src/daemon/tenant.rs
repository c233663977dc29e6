//! Who may use the daemon, how they prove it, and how much of it each may have.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use serde::Deserialize;
use subtle::ConstantTimeEq;
use tokio::runtime::{Builder, Handle};

use super::error::ApiError;
use crate::backend::remote::{KEY_FILE, daemon_folder, random_hex};
use crate::{ApiKey, SandboxError, config};

const KEY_VARIABLE: &str = "PINFOLD_SANDBOXD_API_KEY";
/// The tenant whose key is the variable's, or the generated one.
const DEFAULT: &str = "default";
/// How many requests of the largest size a tenant may have in memory at once.
const LARGE_REQUESTS: usize = 4;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct TenantConfig {
    api_key: Option<ApiKey>,
    api_key_file: Option<PathBuf>,
    max_sandboxes: usize,
    max_memory_mb: usize,
    max_running_steps: usize,
    max_request_mb: u32,
    max_saved: usize,
}

impl Default for TenantConfig {
    fn default() -> Self {
        Self {
            api_key: None,
            api_key_file: None,
            max_sandboxes: 10_000,
            max_memory_mb: usize::MAX,
            max_running_steps: 256,
            // Room for the largest value.
            max_request_mb: 257,
            max_saved: 10_000,
        }
    }
}

pub(super) struct Tenants(Vec<Arc<Tenant>>);

pub(super) struct Tenant {
    pub(super) name: String,
    /// Derived from its key, which is not kept.
    secret: [u8; 32],
    pub(super) sandboxes: Arc<Quota>,
    pub(super) memory_mb: Arc<Quota>,
    pub(super) running_steps: Arc<Quota>,
    pub(super) request_bytes: Arc<Quota>,
    pub(super) max_request_mb: u32,
    pub(super) max_saved: usize,
    /// Its snapshots and paused sandboxes at the last count, and all that it has made since.
    pub(super) saves: AtomicUsize,
    threads: OnceLock<Handle>,
}

/// The two tokens of a sandbox. E2B's SDK sends one to some routes, and the other to others.
#[derive(Clone, Copy)]
pub(super) enum Token {
    Access,
    Traffic,
}

pub(super) struct Quota {
    /// Who has it, and what it counts.
    names: (&'static str, &'static str),
    limit: usize,
    used: AtomicUsize,
}

/// A part of a quota, until it is dropped.
pub(super) struct Share(Arc<Quota>, usize);

impl Tenants {
    pub(super) fn load(
        mut configs: BTreeMap<String, TenantConfig>,
        file: &Path,
        may_generate: bool,
    ) -> Result<Self, SandboxError> {
        let given = std::env::var(KEY_VARIABLE).ok().filter(|key| !key.is_empty());
        if given.is_some() || configs.is_empty() {
            let default = configs.entry(DEFAULT.into()).or_default();
            default.api_key = given.as_deref().map(ApiKey::new).or(default.api_key.take());
        }
        let mut tenants = Self(Vec::new());
        for (name, config) in configs {
            let invalid =
                |problem: &str| SandboxError::Config(format!("the tenant `{name}` {problem}"));
            let key = match (&config.api_key, &config.api_key_file) {
                (Some(key), _) => key.clone(),
                (None, Some(path)) => {
                    ApiKey::new(&fs_err::read_to_string(file.with_file_name("").join(path))?)
                }
                (None, None) if name == DEFAULT && may_generate => generated_key()?,
                (None, None) => {
                    return Err(invalid(&format!(
                        "needs an `api_key`, an `api_key_file` or {KEY_VARIABLE}"
                    )));
                }
            };
            if key.expose().is_empty() {
                return Err(invalid("has an empty key"));
            } else if let Some(other) = tenants.by_key(key.expose().as_bytes()) {
                return Err(invalid(&format!("has the same key as `{}`", other.name)));
            }
            tenants.0.push(Arc::new(Tenant::new(name, &key, &config)));
        }
        Ok(tenants)
    }

    pub(super) fn by_key(&self, key: &[u8]) -> Option<Arc<Tenant>> {
        let secret = derive_secret(key);
        self.only(|tenant| tenant.secret.ct_eq(&secret).into())
    }

    pub(super) fn by_token(&self, id: &str, kind: Token, token: &[u8]) -> Option<Arc<Tenant>> {
        self.only(|tenant| tenant.token(id, kind).as_bytes().ct_eq(token).into())
    }

    pub(super) fn by_name(&self, name: &str) -> Option<Arc<Tenant>> {
        self.only(|tenant| tenant.name == name)
    }

    /// It looks at all of them, so that the time does not tell which one matched.
    fn only(&self, matches: impl Fn(&Tenant) -> bool) -> Option<Arc<Tenant>> {
        self.0
            .iter()
            .fold(None, |found, tenant| if matches(tenant) { Some(tenant) } else { found })
            .cloned()
    }
}

impl Tenant {
    fn new(name: String, key: &ApiKey, config: &TenantConfig) -> Self {
        let quota = |what, limit| Quota::new("this tenant", what, limit);
        let request_bytes = config::bytes(config.max_request_mb).saturating_mul(LARGE_REQUESTS);
        Self {
            name,
            secret: derive_secret(key.expose().as_bytes()),
            sandboxes: quota("sandboxes (`max_sandboxes`)", config.max_sandboxes),
            memory_mb: quota("MiB of memory limits (`max_memory_mb`)", config.max_memory_mb),
            running_steps: quota("running steps (`max_running_steps`)", config.max_running_steps),
            request_bytes: quota("bytes under way (`max_request_mb`)", request_bytes),
            max_request_mb: config.max_request_mb,
            max_saved: config.max_saved,
            saves: config.max_saved.into(),
            threads: OnceLock::new(),
        }
    }

    /// It follows from the key, so any replica can check it and none has to store it.
    pub(super) fn token(&self, id: &str, kind: Token) -> String {
        let mut hasher = blake3::Hasher::new_keyed(&self.secret);
        hasher.update(&[kind as u8]).update(id.as_bytes()).finalize().to_hex().to_string()
    }

    /// Runs work to its end on the tenant's own threads, where its Wasm code runs too. The OS
    /// shares the processors between those, other tenants' and the API's.
    pub(super) fn spawn<F: Future<Output: Send> + Send + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = Result<F::Output, ApiError>> + use<F> {
        let threads = self.threads.get_or_init(|| {
            // Each poll of a busy guest takes a whole time slice, so look for news after each.
            let mut builder = Builder::new_multi_thread();
            builder
                .thread_name("pinfold-steps")
                .global_queue_interval(1)
                .event_interval(2)
                .enable_all();
            builder.build().map_or_else(
                |_| Handle::current(),
                |runtime| Box::leak(Box::new(runtime)).handle().clone(),
            )
        });
        let task = threads.spawn(Box::pin(work));
        async { Ok(task.await.map_err(io::Error::from)?) }
    }
}

impl Quota {
    pub(super) fn new(owner: &'static str, what: &'static str, limit: usize) -> Arc<Self> {
        Arc::new(Self { names: (owner, what), limit, used: 0.into() })
    }

    pub(super) fn take(self: &Arc<Self>, amount: usize) -> Result<Share, ApiError> {
        let mut share = Share(Arc::clone(self), 0);
        share.grow(amount).map(|()| share)
    }
}

impl Share {
    pub(super) fn grow(&mut self, amount: usize) -> Result<(), ApiError> {
        let Quota { names: (owner, what), limit, used } = &*self.0;
        let fits = |used: usize| used.checked_add(amount).filter(|total| total <= limit);
        used.try_update(Ordering::Relaxed, Ordering::Relaxed, fits)
            .map_err(|_| ApiError::over_quota(format!("{owner} may have {limit} {what}")))?;
        self.1 += amount;
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.used.fetch_sub(self.1, Ordering::Relaxed);
    }
}

fn derive_secret(key: &[u8]) -> [u8; 32] {
    blake3::derive_key("pinfold sandboxd 2027-01 tenant secret", key)
}

/// The key from an earlier start, or a new one. Only its file is ever named.
fn generated_key() -> io::Result<ApiKey> {
    let (folder, mut private) = (daemon_folder()?, std::fs::DirBuilder::new());
    let path = folder.join(KEY_FILE);
    if !path.exists() {
        private.recursive(true).mode(0o700).create(&folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&folder)?;
        // Older versions of E2B's SDK take no other form.
        writeln!(file, "e2b_{}", random_hex(40))?;
        // If another daemon has just made one, that stands.
        file.persist_noclobber(&path).ok();
    }
    tracing::info!(file = %path.display(), "using the generated API key");
    Ok(ApiKey::new(&fs_err::read_to_string(path)?))
}
