//! The file that holds a saved sandbox. `docs/saving.md` describes its format.
//!
//! The host reads its manifest, as data. Only a kernel ever looks into its variables.

use std::collections::BTreeMap;
use std::io;
use std::path::{Component, Path};

use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};

use crate::guard::Ledger;
use crate::{SandboxError, setup};

const MAGIC: &[u8; 8] = b"PINFOLD\0";
const VERSION: u32 = 1;
/// The magic, the version and the manifest's length.
const HEADER: usize = 20;

/// A sandbox's variables, imports, functions, classes, packages and files.
#[derive(Clone, PartialEq)]
pub struct Saved {
    pub(crate) manifest: Manifest,
    pub(crate) variables: Bytes,
    /// The content of each of the manifest's files, in their order.
    pub(crate) contents: Vec<Bytes>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Manifest {
    pub(crate) packages: Vec<String>,
    pub(crate) skipped: BTreeMap<String, String>,
    pub(crate) steps: u64,
    /// What the kernel has yet to tell its next step.
    pub(crate) announcement: String,
    /// The state of each global random generator that the code has seeded.
    pub(crate) seeded: serde_json::Map<String, serde_json::Value>,
    pub(crate) guard: Ledger,
    pub(crate) variables_size: usize,
    pub(crate) files: Vec<SavedFile>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct SavedFile {
    /// Whether it is in the folder for temporary files, and not in the workspace.
    pub(crate) temporary: bool,
    pub(crate) path: String,
    #[serde(flatten)]
    pub(crate) kind: SavedKind,
    pub(crate) mode: u32,
    /// Seconds since 1970.
    pub(crate) modified: f64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(crate) enum SavedKind {
    File { size: usize },
    Folder,
    Link { target: String },
}

impl Saved {
    /// The requirements that a sandbox installs when it resumes this.
    pub fn packages(&self) -> &[String] {
        &self.manifest.packages
    }

    /// The variables and files that were left out, each with the reason.
    pub fn skipped(&self) -> &BTreeMap<String, String> {
        &self.manifest.skipped
    }

    /// Reads a file, and checks it.
    pub async fn read(path: impl AsRef<Path>) -> Result<Self, SandboxError> {
        let path = path.as_ref().to_owned();
        setup::blocking(move || {
            // So that a large file of another kind is refused before it is read.
            let (mut file, mut bytes) = (fs_err::File::open(path)?, Vec::new());
            io::copy(&mut io::Read::take(&mut file, HEADER as u64), &mut bytes)?;
            check_header(&bytes)?;
            io::Read::read_to_end(&mut file, &mut bytes)?;
            Self::from_bytes(bytes)
        })
        .await
    }

    /// Writes a file that only its owner can read. Any file at that path is replaced whole or not
    /// at all.
    pub async fn write(&self, path: impl AsRef<Path>) -> Result<(), SandboxError> {
        let (saved, path) = (self.clone(), std::path::absolute(path)?);
        setup::blocking(move || Ok(setup::write_privately(&path, &saved.pieces())?)).await
    }

    /// The content of its file.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.pieces().concat()
    }

    /// Checks the content of a file. One that is truncated, altered or newer is refused.
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Result<Self, SandboxError> {
        let mut rest: Bytes = bytes.into();
        check_header(&rest)?;
        let checksum = rest.split_off(rest.len().saturating_sub(blake3::OUT_LEN));
        if rest.len() < HEADER || blake3::hash(&rest) != checksum[..] {
            return Err(refusal("it is truncated or has been altered: its checksum is wrong"));
        }
        rest.advance(HEADER - size_of::<u64>());
        let manifest_size = usize::try_from(rest.get_u64_le()).unwrap_or(usize::MAX);
        let mut take = |size: usize| {
            (size <= rest.len())
                .then(|| rest.split_to(size))
                .ok_or_else(|| refusal("a part is missing"))
        };
        let manifest: Manifest = serde_json::from_slice(&take(manifest_size)?)
            .map_err(|error| refusal(format!("its manifest is malformed: {error}")))?;
        let variables = take(manifest.variables_size)?;
        let content = |file: &SavedFile| {
            let is_name = |part| matches!(part, Component::Normal(_));
            match file.kind {
                _ if !Path::new(&file.path).components().all(is_name) => {
                    Err(refusal(format!("the path {:?} leads out of the workspace", file.path)))
                }
                SavedKind::File { size } => take(size),
                _ => Ok(Bytes::new()),
            }
        };
        let contents = manifest.files.iter().map(content).collect::<Result<_, _>>()?;
        Ok(Self { manifest, variables, contents })
    }

    /// Has the first step after a load start with this news, on its stderr.
    pub(crate) fn announce(&mut self, news: &str) {
        let news = news.trim_end_matches('.');
        self.manifest.announcement.extend(["The sandbox was saved and resumed, and ", news, ".\n"]);
    }

    pub(crate) fn announce_skipped(&mut self) {
        if !self.manifest.skipped.is_empty() {
            let reasons = crate::error::cannot_save(&self.manifest.skipped);
            self.announce(&format!("{reasons}. They are gone"));
        }
    }

    pub(crate) fn pieces(&self) -> Vec<Bytes> {
        // Its keys are all strings, so this cannot fail.
        let manifest = serde_json::to_vec(&self.manifest).unwrap_or_default();
        let mut header = MAGIC.to_vec();
        header.put_u32_le(VERSION);
        header.put_u64_le(manifest.len() as u64);
        let mut pieces = vec![header.into(), manifest.into(), self.variables.clone()];
        pieces.extend(self.contents.iter().cloned());
        let mut hasher = blake3::Hasher::new();
        for piece in &pieces {
            hasher.update(piece);
        }
        pieces.push(Bytes::copy_from_slice(hasher.finalize().as_bytes()));
        pieces
    }
}

impl std::fmt::Debug for Saved {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Saved").field("packages", &self.manifest.packages).finish_non_exhaustive()
    }
}

fn check_header(bytes: &[u8]) -> Result<(), SandboxError> {
    let mut rest =
        bytes.strip_prefix(MAGIC).ok_or_else(|| refusal("it is not a file that Pinfold saved"))?;
    match rest.try_get_u32_le() {
        Ok(version) if version > VERSION => Err(refusal(format!(
            "it has version {version} of the format, and this release reads up to {VERSION}; upgrade Pinfold"
        ))),
        _ => Ok(()),
    }
}

fn refusal(problem: impl Into<String>) -> SandboxError {
    SandboxError::Unloadable(problem.into())
}
