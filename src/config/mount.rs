//! Host folders that a sandbox can see.

use std::path::{Component, PathBuf};

use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::SandboxError;

/// A host folder that the code can see. In settings it is a table or `SOURCE[:TARGET][:rw]`.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(remote = "Self", deny_unknown_fields)]
#[non_exhaustive]
pub struct Mount {
    /// The folder on the host.
    pub source: PathBuf,
    /// Where the code finds it: a path relative to the workspace, or an absolute one. By default
    /// it is the folder's absolute path on the host.
    #[serde(default)]
    pub target: Option<PathBuf>,
    /// Whether the code may change it.
    #[serde(default)]
    pub writable: bool,
}

impl Mount {
    /// A folder that the code can only read.
    pub fn read_only(source: impl Into<PathBuf>) -> Self {
        Self { source: source.into(), target: None, writable: false }
    }

    /// A folder that the code can read and change.
    pub fn writable(source: impl Into<PathBuf>) -> Self {
        Self { writable: true, ..Self::read_only(source) }
    }

    /// Sets where the code finds the folder.
    #[must_use]
    pub fn at(self, target: impl Into<PathBuf>) -> Self {
        Self { target: Some(target.into()), ..self }
    }

    /// The folder's real path on the host, and its path for the code.
    pub(crate) fn resolve(&self) -> Result<(PathBuf, PathBuf), SandboxError> {
        let invalid = |problem: &dyn std::fmt::Display| {
            SandboxError::Config(format!("cannot mount `{}`: {problem}", self.source.display()))
        };
        let source = self.source.canonicalize().map_err(|error| invalid(&error))?;
        if !source.is_dir() {
            return Err(invalid(&"it is not a folder; mount its folder, or use `write_file`"));
        }
        let climbs = |path: &PathBuf| path.components().any(|part| part == Component::ParentDir);
        let target = match &self.target {
            Some(target) if climbs(target) || target.file_name().is_none() => {
                return Err(invalid(&"its target must end in a name, and hold no `..`"));
            }
            Some(target) => target.clone(),
            None if climbs(&self.source) => source.clone(),
            None => std::path::absolute(&self.source)?,
        };
        Ok((source, target))
    }
}

impl From<&str> for Mount {
    fn from(text: &str) -> Self {
        let (paths, writable) = match text.rsplit_once(':') {
            Some((paths, mode @ ("rw" | "ro"))) => (paths, mode == "rw"),
            _ => (text, false),
        };
        match paths.split_once(':') {
            Some((source, target)) => Self { writable, ..Self::read_only(source).at(target) },
            None => Self { writable, ..Self::read_only(paths) },
        }
    }
}

impl<'de> Deserialize<'de> for Mount {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct TextOrTable;

        impl<'de> Visitor<'de> for TextOrTable {
            type Value = Mount;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("`SOURCE[:TARGET][:rw]`, or a table with `source`")
            }

            fn visit_str<E>(self, text: &str) -> Result<Mount, E> {
                Ok(text.into())
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Mount, A::Error> {
                Mount::deserialize(MapAccessDeserializer::new(table))
            }
        }

        deserializer.deserialize_any(TextOrTable)
    }
}
