//! Folders that are built once and then shared by all of a user's processes.
//!
//! An entry appears whole or not at all: it is built beside its place, under a lock, and renamed.
//! It holds native code, so the cache is private and an entry that changed is built again.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::progress;
use crate::SandboxError;

const MANIFEST: &str = ".manifest.json";
const ADVICE: &str = "set PINFOLD_CACHE_DIR to a folder that only you can write to";

pub(crate) struct Entry {
    path: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct Stamp {
    size: u64,
    modified: (i64, i64),
    digest: String,
}

type Manifest = BTreeMap<PathBuf, Stamp>;

impl Entry {
    /// The entry that is made from `inputs`. It may not exist yet.
    pub(crate) fn new(name: &str, inputs: &impl Hash) -> Result<Self, SandboxError> {
        Ok(Self { path: root()?.join(format!("{name}-{}", digest_of(inputs))) })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn is_ready(&self) -> bool {
        let manifest = std::fs::read(self.path.join(MANIFEST)).ok();
        let manifest = manifest.and_then(|text| serde_json::from_slice::<Manifest>(&text).ok());
        manifest.is_some_and(|files| {
            files.iter().all(|(path, stamp)| stamp.matches(&self.path.join(path)).unwrap_or(false))
        })
    }

    /// Has `build` fill an empty folder, unless the entry is ready.
    pub(crate) fn ensure(
        self,
        build: impl FnOnce(&Path) -> Result<(), SandboxError>,
    ) -> Result<Self, SandboxError> {
        if self.is_ready() {
            return Ok(self);
        }
        let lock = fs_err::File::create(self.path.with_extension("lock")).map_err(unusable)?;
        if lock.file().try_lock().is_err() {
            progress("waiting for another process to finish setting up");
            lock.file().lock()?;
        }
        if self.is_ready() {
            return Ok(self);
        }
        if self.path.exists() {
            progress(format_args!("`{}` is damaged, and will be made again", self.path.display()));
        }
        // Helpers of a builder that was killed may still be writing, so no folder is used twice.
        let scratch = self.path.with_extension("partial");
        for leftover in [&scratch, &self.path] {
            std::fs::remove_dir_all(leftover).or_else(|_| std::fs::remove_file(leftover)).ok();
        }
        fs_err::create_dir_all(&scratch)?;
        let folder = tempfile::tempdir_in(&scratch)?;
        build(folder.path())?;

        let mut manifest = Manifest::new();
        stamp_tree(folder.path(), Path::new(""), &mut manifest)?;
        // Synced first, so that a power cut cannot leave stamps that vouch for unwritten data.
        #[cfg(target_os = "linux")]
        rustix::fs::syncfs(lock.file()).map_err(io::Error::from)?;
        fs_err::write(
            folder.path().join(MANIFEST),
            serde_json::to_vec(&manifest).map_err(io::Error::from)?,
        )?;
        fs_err::rename(folder.keep(), &self.path)?;
        std::fs::remove_dir_all(scratch).ok();
        Ok(self)
    }
}

/// A short name for whatever is made from `inputs`.
pub(crate) fn digest_of(inputs: &impl Hash) -> String {
    let mut digest = Digest(blake3::Hasher::new());
    inputs.hash(&mut digest);
    digest.0.finalize().to_hex()[..24].into()
}

/// The cache folder: `PINFOLD_CACHE_DIR`, or `pinfold` in the platform's usual place.
pub(crate) fn root() -> Result<PathBuf, SandboxError> {
    let named = std::env::var_os("PINFOLD_CACHE_DIR").filter(|path| !path.is_empty());
    let path = named.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("pinfold")));
    let path = path.ok_or_else(|| SandboxError::unavailable("there is no home folder", ADVICE))?;
    let problem = |cause: &dyn std::fmt::Display| {
        SandboxError::unavailable(
            format!("cannot use the cache `{}`: {cause}", path.display()),
            ADVICE,
        )
    };
    let mut private = std::fs::DirBuilder::new();
    private.recursive(true).mode(0o700).create(&path).map_err(|error| problem(&error))?;
    let metadata = path.metadata().map_err(|error| problem(&error))?;
    let trusted_owner = [0, rustix::process::geteuid().as_raw()].contains(&metadata.uid());
    if !trusted_owner || metadata.mode() & 0o022 != 0 {
        return Err(problem(&"other users can write to it, and it holds native code"));
    }
    Ok(std::path::absolute(path)?)
}

fn unusable(error: io::Error) -> SandboxError {
    SandboxError::unavailable(error, ADVICE)
}

impl Stamp {
    /// Hashing would double a start's time, so an untouched file is taken at its word.
    fn matches(&self, path: &Path) -> io::Result<bool> {
        let metadata = path.metadata()?;
        let untouched = (metadata.mtime(), metadata.mtime_nsec()) == self.modified;
        Ok(metadata.len() == self.size && (untouched || digest(path)? == self.digest))
    }
}

fn stamp_tree(root: &Path, folder: &Path, manifest: &mut Manifest) -> io::Result<()> {
    for entry in fs_err::read_dir(root.join(folder))? {
        let entry = entry?;
        let (path, metadata) = (folder.join(entry.file_name()), entry.metadata()?);
        if metadata.is_dir() {
            stamp_tree(root, &path, manifest)?;
        } else if metadata.is_file() {
            let modified = (metadata.mtime(), metadata.mtime_nsec());
            manifest.insert(
                path,
                Stamp { size: metadata.len(), modified, digest: digest(&entry.path())? },
            );
        }
    }
    Ok(())
}

fn digest(path: &Path) -> io::Result<String> {
    Ok(blake3::Hasher::new().update_reader(fs_err::File::open(path)?)?.finalize().to_string())
}

/// Lets anything that is `Hash` feed a digest that does not collide.
struct Digest(blake3::Hasher);

impl Hasher for Digest {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        self.0.finalize().as_bytes().first_chunk().map_or(0, |head| u64::from_le_bytes(*head))
    }
}
