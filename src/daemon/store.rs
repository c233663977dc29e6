//! Saved sandboxes, in a folder or a bucket. `docs/sandboxd.md` describes the layout.
//!
//! Each save of a sandbox has a number, and up to three objects: its `state`, its `record`, and a
//! `claim` that names the daemon which has it. Creating the claim is conditional, and is the only
//! write that is. It needs no compare-and-swap, which a folder lacks.

use std::collections::{BTreeMap, HashMap};
use std::fs::{File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use chrono::{DateTime, Utc};
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{
    ClientConfigKey, Error, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, PutPayload,
    RetryConfig,
};
use parking_lot::Mutex;
use reqwest::Url;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::OwnedMutexGuard;
use walkdir::WalkDir;

use super::error::{ApiError, Reply};
use super::image::Image;
use super::record::Record;
use crate::backend::remote::{daemon_folder, http};
use crate::{SandboxError, Saved};

const SANDBOXES: &str = "v1/sandboxes";
/// For all but the reading and writing of a state, which may be large.
const PATIENCE: Duration = Duration::from_secs(5);
const PARALLEL_READS: usize = 16;

pub(super) struct Store {
    objects: Arc<dyn ObjectStore>,
    replica: String,
    /// What has to be done to the store, and has failed or not been tried yet.
    chores: Mutex<HashMap<String, Chore>>,
    /// One thing at a time is done about each sandbox.
    locks: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
    /// A record never changes.
    records: Mutex<HashMap<Path, Arc<Record>>>,
    _sole_use: Option<File>,
}

#[derive(Clone, Copy, PartialEq)]
enum Chore {
    Release(u64),
    Forget,
}

/// What the store says about a sandbox's last save.
pub(super) enum Standing {
    Unknown,
    /// Nobody has it, or only this daemon does.
    Saved(u64, Arc<Record>),
    Claimed {
        replica: String,
    },
}

/// The objects of one save.
#[derive(Default)]
pub(super) struct Parts {
    pub(super) record: Option<Path>,
    pub(super) claim: Option<Path>,
    pub(super) changed: DateTime<Utc>,
}

impl Store {
    pub(super) fn open(
        url: Option<&str>,
        replica: &str,
        is_shared: bool,
    ) -> Result<Self, SandboxError> {
        let invalid =
            |problem: &dyn std::fmt::Display| SandboxError::Config(format!("`store`: {problem}"));
        let url = url
            .map(Url::parse)
            .transpose()
            .map_err(|error| invalid(&format!("{error}; use file:// or s3://")))?;
        let mut sole_use = None;
        let objects: Arc<dyn ObjectStore> = match url {
            Some(url) if url.scheme() == "s3" => {
                Arc::new(bucket(&url).map_err(|error| invalid(&http::explain(&error)))?)
            }
            url => {
                let folder = match url {
                    Some(url) => (url.to_file_path().ok().filter(|_| url.scheme() == "file"))
                        .ok_or_else(|| invalid(&"use file:///FOLDER or s3://BUCKET"))?,
                    None => daemon_folder()?.join("store"),
                };
                std::fs::DirBuilder::new()
                    .recursive(true)
                    .mode(0o700)
                    .create(&folder)
                    .map_err(|error| invalid(&error))?;
                sole_use = (!is_shared).then(|| take_for_oneself(&folder)).transpose()?;
                let folder =
                    LocalFileSystem::new_with_prefix(folder).map_err(|error| invalid(&error))?;
                Arc::new(folder.with_automatic_cleanup(true).with_fsync(true))
            }
        };
        Ok(Self {
            objects,
            replica: replica.into(),
            chores: Mutex::default(),
            locks: Mutex::default(),
            records: Mutex::default(),
            _sole_use: sole_use,
        })
    }

    pub(super) fn lock(&self, id: &str) -> impl Future<Output = OwnedMutexGuard<()>> + use<> {
        let mut locks = self.locks.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(id).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(id.into(), Arc::downgrade(&lock));
        lock.lock_owned()
    }

    /// Saves a sandbox under this daemon's claim. Even if the write fails and lands later, no
    /// other daemon will take a sandbox that still runs here.
    pub(super) async fn put(&self, image: Image, generation: u64) -> Reply<()> {
        let base = format!("{SANDBOXES}/{}/{generation}", image.record.id);
        self.write(&format!("{base}.claim"), &self.replica).await?;
        let id = image.record.id.clone();
        self.put_image(&base, image, |record| record).await?;
        self.remove_saves(&id, |each| each < generation).await
    }

    /// Writes `base.state`, and then `base.record`, which is what makes it count.
    pub(super) async fn put_image<T: Serialize>(
        &self,
        base: &str,
        Image { mut record, saves }: Image,
        wrap: impl FnOnce(Record) -> T,
    ) -> Reply<()> {
        let pieces = tokio::task::spawn_blocking(move || {
            saves.iter().map(Saved::pieces).collect::<Vec<_>>()
        });
        let pieces = pieces.await.map_err(std::io::Error::from)?;
        for (context, pieces) in record.contexts.iter_mut().zip(&pieces) {
            context.size = pieces.iter().map(Bytes::len).sum();
        }
        let state: PutPayload =
            pieces.into_iter().flatten().filter(|piece| !piece.is_empty()).collect();
        let (patience, path) =
            (time_to_move(state.content_length()), format!("{base}.state").into());
        within(patience, self.objects.put(&path, state)).await?;
        let record = serde_json::to_vec(&wrap(record)).map_err(std::io::Error::from)?;
        briefly(self.objects.put(&format!("{base}.record").into(), record.into())).await.map(drop)
    }

    pub(super) async fn get_image(&self, base: &str, record: Record) -> Reply<Image> {
        let sizes: Vec<_> = record.contexts.iter().map(|context| context.size).collect();
        let read = async { self.objects.get(&format!("{base}.state").into()).await?.bytes().await };
        let mut state = within(time_to_move(sizes.iter().sum()), read).await?;
        let saves = tokio::task::spawn_blocking(move || {
            let each = sizes
                .into_iter()
                .map(|size| Saved::from_bytes(state.split_to(size.min(state.len()))));
            each.collect::<Result<_, _>>()
        });
        Ok(Image { record, saves: saves.await.map_err(std::io::Error::from)?? })
    }

    pub(super) async fn standing(&self, id: &str) -> Reply<Standing> {
        if self.chores.lock().get(id) == Some(&Chore::Forget) {
            return Ok(Standing::Unknown);
        }
        // An object that goes between the listing and the read means that there is news.
        for _ in 0..3 {
            let Some((generation, parts)) = self.last_saves(id).await?.remove(id) else {
                return Ok(Standing::Unknown);
            };
            if let Some(claim) = &parts.claim {
                match self.read::<String>(claim).await? {
                    Some(replica) if replica != self.replica => {
                        return Ok(Standing::Claimed { replica });
                    }
                    Some(_) if parts.record.is_none() => return Ok(Standing::Unknown),
                    _ => {}
                }
            }
            if let Some(path) = &parts.record
                && let Some(record) = self.read(path).await?
            {
                return Ok(Standing::Saved(generation, Arc::new(record)));
            }
        }
        Ok(Standing::Unknown)
    }

    /// Returns whether this save is now this daemon's to resume or to delete. The caller has the
    /// sandbox's lock.
    pub(super) async fn claim(&self, id: &str, generation: u64) -> Reply<bool> {
        let path = |part| Path::from(format!("{SANDBOXES}/{id}/{generation}.{part}"));
        // Should this be cut short, the claim must not stay.
        self.release_later(id, generation);
        let (claim, name) = (path("claim"), serde_json::to_vec(&self.replica).unwrap_or_default());
        let created = briefly(async {
            match self.objects.put_opts(&claim, name.into(), PutMode::Create.into()).await {
                Err(Error::AlreadyExists { .. }) => Ok(false),
                written => written.map(|_| true),
            }
        });
        let is_ours =
            created.await? || self.read::<String>(&claim).await?.as_ref() == Some(&self.replica);
        // Whoever resumed it before has deleted the record, and only then its own claim.
        Ok(is_ours && self.read::<Record>(&path("record")).await?.is_some())
    }

    pub(super) async fn fetch(&self, record: Record, generation: u64) -> Reply<Image> {
        self.get_image(&format!("{SANDBOXES}/{}/{generation}", record.id), record).await
    }

    /// The sandbox runs here now, so its save is out of date. In a cluster the claim stays, to
    /// lead other replicas here.
    pub(super) async fn keep(&self, id: &str, generation: u64, keep_claim: bool) {
        self.chores.lock().retain(|each, due| each != id || *due == Chore::Forget);
        let parts = ["record", "state"].into_iter().chain((!keep_claim).then_some("claim"));
        for part in parts {
            if self.delete(&format!("{SANDBOXES}/{id}/{generation}.{part}").into()).await.is_err() {
                return;
            }
        }
    }

    pub(super) fn release_later(&self, id: &str, generation: u64) {
        let mut chores = self.chores.lock();
        if chores.get(id) != Some(&Chore::Forget) {
            chores.insert(id.into(), Chore::Release(generation));
        }
    }

    /// From now on the sandbox is unknown, even if the store cannot be told yet.
    pub(super) fn doom(&self, id: &str) {
        self.chores.lock().insert(id.into(), Chore::Forget);
    }

    /// Does what is due for a sandbox. If that fails, it stays due.
    pub(super) async fn do_chore(&self, id: &str) {
        if !self.chores.lock().contains_key(id) {
            return;
        }
        let _lock = self.lock(id).await;
        let Some(chore) = self.chores.lock().get(id).copied() else { return };
        let done = async {
            let Chore::Release(generation) = chore else {
                return self.remove_saves(id, |_| true).await;
            };
            let claim = format!("{SANDBOXES}/{id}/{generation}.claim").into();
            let is_ours = self.read::<String>(&claim).await?.as_ref() == Some(&self.replica);
            if is_ours { self.delete(&claim).await } else { Ok(()) }
        };
        if done.await.is_ok() {
            self.chores.lock().retain(|each, due| each != id || *due != chore);
        }
    }

    /// Returns whether all are done.
    pub(super) async fn do_chores(&self) -> bool {
        let ids: Vec<_> = self.chores.lock().keys().cloned().collect();
        stream::iter(&ids).for_each_concurrent(PARALLEL_READS, |id| self.do_chore(id)).await;
        self.chores.lock().is_empty()
    }

    /// The records of the sandboxes that nobody has.
    pub(super) async fn unclaimed(&self) -> Reply<Vec<Arc<Record>>> {
        let saves = self.last_saves("").await?.into_values();
        let paths: Vec<_> =
            saves.filter_map(|(_, parts)| parts.record.filter(|_| parts.claim.is_none())).collect();
        let record = |path: Path| async move {
            let known = self.records.lock().get(&path).cloned();
            let record =
                if known.is_some() { known } else { self.read(&path).await?.map(Arc::new) };
            Reply::Ok(record.map(|record| (path, record)))
        };
        let records: Vec<_> =
            stream::iter(paths).map(record).buffer_unordered(PARALLEL_READS).try_collect().await?;
        let mut known = self.records.lock();
        *known = records.into_iter().flatten().collect();
        Ok(known.values().cloned().collect())
    }

    /// The last save of the sandbox `id`, or with an empty one of each.
    pub(super) async fn last_saves(&self, id: &str) -> Reply<HashMap<String, (u64, Parts)>> {
        let mut saves: BTreeMap<(String, u64), Parts> = BTreeMap::new();
        for object in self.list(&format!("{SANDBOXES}/{id}")).await? {
            if let Some((id, generation, part)) = parse_name(&object.location) {
                let parts = saves.entry((id, generation)).or_default();
                parts.changed = parts.changed.max(object.last_modified);
                match &*part {
                    "record" => parts.record = Some(object.location),
                    "claim" => parts.claim = Some(object.location),
                    _ => {}
                }
            }
        }
        Ok(saves.into_iter().map(|((id, generation), parts)| (id, (generation, parts))).collect())
    }

    async fn remove_saves(&self, id: &str, matches: impl Fn(u64) -> bool) -> Reply<()> {
        let mut objects = self.list(&format!("{SANDBOXES}/{id}")).await?;
        objects.retain(|object| {
            parse_name(&object.location).is_some_and(|(_, generation, _)| matches(generation))
        });
        // Records go first, so that no save is ever there without its claim.
        objects.sort_by_key(|object| object.location.extension() != Some("record"));
        for object in objects {
            self.delete(&object.location).await?;
        }
        Ok(())
    }

    pub(super) async fn list(&self, prefix: &str) -> Reply<Vec<ObjectMeta>> {
        let mut objects = self.objects.list(Some(&prefix.into()));
        let mut all = Vec::new();
        while let Some(object) = briefly(objects.try_next()).await? {
            all.push(object);
        }
        Ok(all)
    }

    /// `None` if there is no such object.
    pub(super) async fn read<T: DeserializeOwned>(&self, path: &Path) -> Reply<Option<T>> {
        let read = briefly(async {
            match self.objects.get(path).await {
                Err(Error::NotFound { .. }) => Ok(None),
                object => object?.bytes().await.map(Some),
            }
        });
        let parsed = read.await?.map(|bytes| serde_json::from_slice(&bytes)).transpose();
        Ok(parsed
            .inspect_err(|error| tracing::error!(%path, %error, "an object is damaged"))
            .unwrap_or(None))
    }

    pub(super) async fn write(&self, path: &str, value: &impl Serialize) -> Reply<()> {
        let bytes = serde_json::to_vec(value).map_err(std::io::Error::from)?;
        briefly(self.objects.put(&path.into(), bytes.into())).await.map(drop)
    }

    pub(super) async fn delete(&self, path: &Path) -> Reply<()> {
        briefly(async {
            match self.objects.delete(path).await {
                Err(Error::NotFound { .. }) => Ok(()),
                deleted => deleted,
            }
        })
        .await
    }
}

/// Two daemons that do not know of each other would take each other's sandboxes.
fn take_for_oneself(folder: &std::path::Path) -> Result<File, SandboxError> {
    let file = File::create(folder.join("lock"))?;
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        let problem = format!("another daemon uses the store `{}`", folder.display());
        return Err(SandboxError::unavailable(problem, "give this one its own `--store`"));
    }
    // A write that was killed leaves `NAME#1`, which `object_store` neither lists nor removes.
    for entry in WalkDir::new(folder.join("v1")).into_iter().flatten() {
        if entry.file_name().to_string_lossy().contains('#') {
            std::fs::remove_file(entry.path()).ok();
        }
    }
    Ok(file)
}

fn bucket(url: &Url) -> Result<impl ObjectStore + use<>, Error> {
    let client = |key| AmazonS3ConfigKey::Client(key);
    let retry = RetryConfig { max_retries: 2, retry_timeout: PATIENCE, ..RetryConfig::default() };
    let bucket = (AmazonS3Builder::from_env().with_url(url.as_str()).with_retry(retry))
        .with_config(client(ClientConfigKey::ConnectTimeout), "2s")
        .with_config(client(ClientConfigKey::Timeout), "1h");
    Ok(PrefixStore::new(bucket.build()?, Path::from_url_path(url.path())?))
}

/// A store that hangs must not hold a client up for long.
async fn briefly<T>(call: impl Future<Output = Result<T, Error>>) -> Reply<T> {
    within(PATIENCE, call).await
}

/// At a MiB a second.
fn time_to_move(bytes: usize) -> Duration {
    Duration::from_secs(30 + (bytes >> 20) as u64)
}

async fn within<T>(patience: Duration, call: impl Future<Output = Result<T, Error>>) -> Reply<T> {
    let late = |late| Error::Generic { store: "the store", source: Box::new(late) };
    tokio::time::timeout(patience, call).await.map_err(late).flatten().map_err(ApiError::from)
}

/// The sandbox's id, the save's number and the part.
fn parse_name(path: &Path) -> Option<(String, u64, String)> {
    let (id, name) = path.as_ref().strip_prefix(SANDBOXES)?.strip_prefix('/')?.split_once('/')?;
    let (generation, part) = name.split_once('.')?;
    Some((id.into(), generation.parse().ok()?, part.into()))
}
