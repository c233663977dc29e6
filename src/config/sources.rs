//! Merges settings from a file, the environment and arguments.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use super::Config;
use crate::SandboxError;

/// Settings given as arguments or flags, by key.
pub type Overrides = serde_json::Map<String, Json>;

/// Each variable, with the key that it sets.
const VARIABLES: &[(&str, &str, Shape)] = &[
    ("PINFOLD_BACKEND", "backend", Shape::Text),
    ("PINFOLD_TIMEOUT", "timeout", Shape::Toml),
    ("PINFOLD_WALL_TIMEOUT", "wall_timeout", Shape::Toml),
    ("PINFOLD_MAX_TOOL_CALLS", "max_tool_calls", Shape::Toml),
    ("PINFOLD_MEMORY_MB", "memory_mb", Shape::Toml),
    ("PINFOLD_MAX_LOG_CHARS", "max_log_chars", Shape::Toml),
    ("PINFOLD_MAX_OUTPUT_MB", "max_output_mb", Shape::Toml),
    ("PINFOLD_MAX_SOURCE_MB", "max_source_mb", Shape::Toml),
    ("PINFOLD_MAX_VALUE_MB", "max_value_mb", Shape::Toml),
    ("PINFOLD_WORKSPACE_MB", "workspace_mb", Shape::Toml),
    ("PINFOLD_AUTHORIZED_IMPORTS", "authorized_imports", Shape::List),
    ("PINFOLD_DIALECT", "dialect", Shape::Text),
    ("PINFOLD_PACKAGES", "packages", Shape::List),
    ("PINFOLD_MOUNTS", "mounts", Shape::List),
    ("PINFOLD_ENV", "env", Shape::Toml),
    ("PINFOLD_NETWORK", "network", Shape::Flag),
    ("PINFOLD_ALLOW_SUBPROCESS", "allow_subprocess", Shape::Flag),
    ("PINFOLD_RULES", "rules", Shape::Toml),
    ("PINFOLD_HISTORY_MB", "history_mb", Shape::Toml),
    ("PINFOLD_WARM", "warm", Shape::Toml),
    ("PINFOLD_DOCKER_BASE_IMAGE", "docker.base_image", Shape::Text),
    ("PINFOLD_DOCKER_DOCKERFILE", "docker.dockerfile", Shape::Text),
    ("PINFOLD_DOCKER_IMAGE", "docker.image", Shape::Text),
    ("PINFOLD_DOCKER_CPUS", "docker.cpus", Shape::Toml),
    ("PINFOLD_DOCKER_PIDS", "docker.pids", Shape::Toml),
    ("PINFOLD_DOCKER_RUNTIME", "docker.runtime", Shape::Text),
    ("PINFOLD_LOCAL_PYTHON", "local.python", Shape::Text),
    ("E2B_API_KEY", "e2b.api_key", Shape::Text),
    ("E2B_API_URL", "e2b.api_url", Shape::Text),
    ("E2B_SANDBOX_URL", "e2b.sandbox_url", Shape::Text),
    ("E2B_DOMAIN", "e2b.domain", Shape::Text),
    ("PINFOLD_E2B_TEMPLATE", "e2b.template", Shape::Text),
    ("PINFOLD_SANDBOXD_URL", "sandboxd.url", Shape::Text),
    ("PINFOLD_SANDBOXD_API_KEY", "sandboxd.api_key", Shape::Text),
    ("PINFOLD_SANDBOXD_TEMPLATE", "sandboxd.template", Shape::Text),
];

/// The keys that give up isolation, which the environment cannot set.
const UNSAFE_KEYS: &[&str] = &["allow_pickle", "allow_unconfined"];

#[derive(Clone, Copy)]
enum Shape {
    Text,
    Flag,
    List,
    Toml,
}

impl Config {
    /// The defaults, then the file, then `PINFOLD_*` variables, then `overrides`.
    ///
    /// The file is `file`, or else the one that `PINFOLD_CONFIG` names. No other is ever read.
    pub fn load(file: Option<&Path>, overrides: Overrides) -> Result<Self, SandboxError> {
        static MISSPELT: LazyLock<Option<String>> = LazyLock::new(misspelt_variable);
        if let Some(problem) = &*MISSPELT {
            return Err(SandboxError::Config(problem.clone()));
        }
        let mut settings = match (file, variable("PINFOLD_CONFIG")) {
            (Some(file), _) => read_file(file)?,
            (None, Some(file)) => without_unsafe_keys(read_file(Path::new(&file))?)?,
            (None, None) => Overrides::new(),
        };
        for &(name, key, shape) in VARIABLES {
            if let Some(text) = variable(name) {
                let layer = from_variable(key, shape, &text.to_string_lossy());
                parse::<Self>(layer.clone(), &format!("{name}: "))?;
                merge(&mut settings, layer);
            }
        }
        merge(&mut settings, overrides);
        parse(settings, "")
    }
}

fn read_file(path: &Path) -> Result<Overrides, SandboxError> {
    let (settings, origin) = read_toml(path)?;
    anchored(settings, path, &origin)
}

/// Also returns how a message about the file starts.
pub(crate) fn read_toml(path: &Path) -> Result<(Overrides, String), SandboxError> {
    let origin = format!("config file `{}`: ", path.display());
    let invalid = |problem| SandboxError::Config(format!("{origin}{problem}"));
    let text = std::fs::read_to_string(path).map_err(|error| invalid(error.to_string()))?;
    // The parser's own message quotes the line, which may hold a key.
    let settings = toml::from_str(&text).map_err(|error| {
        let before = text.bytes().take(error.span().unwrap_or_default().start);
        let line = 1 + before.filter(|&byte| byte == b'\n').count();
        let is_lookalike =
            |c: &char| !c.is_ascii() && (c.is_whitespace() || "‘’“”\u{200b}".contains(*c));
        let lookalike = text.lines().nth(line - 1).and_then(|line| line.chars().find(is_lookalike));
        let hint = lookalike
            .map(|c| format!("; its U+{:04X} is not a plain space or quote", u32::from(c)));
        invalid(format!(
            "TOML parse error at line {line}: {}{}",
            error.message(),
            hint.unwrap_or_default()
        ))
    })?;
    Ok((settings, origin))
}

/// Makes the paths in a file's settings mean the same from whichever folder it is used.
pub(crate) fn anchored(
    mut settings: Overrides,
    file: &Path,
    origin: &str,
) -> Result<Overrides, SandboxError> {
    let config: Config = parse(settings.clone(), origin)?;
    let folder = file.parent().map(PathBuf::from).unwrap_or_default();
    let mounts = config.mounts.iter().map(|mount| {
        let source = folder.join(&mount.source).to_string_lossy().into_owned();
        serde_json::json!({"source": source, "target": mount.target, "writable": mount.writable})
    });
    settings.insert("mounts".into(), mounts.collect());
    if let Some(dockerfile) = config.docker.dockerfile {
        settings["docker"]["dockerfile"] = folder.join(dockerfile).to_string_lossy().into();
    }
    // A bare name is looked up on `PATH`, unless something of that name is beside the file.
    if let Some(python) =
        config.local.python.map(|path| folder.join(path)).filter(|path| path.exists())
    {
        settings["local"]["python"] = python.to_string_lossy().into();
    }
    Ok(settings)
}

/// A variable may name a file, but not in order to do what no variable may.
fn without_unsafe_keys(settings: Overrides) -> Result<Overrides, SandboxError> {
    match UNSAFE_KEYS.iter().find(|&&key| settings.get(key) == Some(&Json::Bool(true))) {
        Some(key) => Err(SandboxError::Config(format!(
            "the file that PINFOLD_CONFIG names cannot turn on `{key}`; pass the file as an argument"
        ))),
        None => Ok(settings),
    }
}

/// A limit under a misspelt name would not hold. Other names are let be: Kubernetes, for one, makes
/// variables from the names of its services.
fn misspelt_variable() -> Option<String> {
    let known = || VARIABLES.iter().map(|&(name, ..)| name).chain(["PINFOLD_CONFIG"]);
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    names.filter(|name| name.starts_with("PINFOLD_") && !known().any(|each| each == name)).find_map(
        |name| {
            let is_near = |each: &&str| {
                strsim::damerau_levenshtein(each, &name) <= 2
                    || each.strip_suffix("_MB") == Some(&name)
            };
            Some(format!("unknown variable {name}; did you mean {}?", known().find(is_near)?))
        },
    )
}

fn variable(name: &str) -> Option<std::ffi::OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

fn from_variable(key: &str, shape: Shape, text: &str) -> Overrides {
    let value = match (shape, text.trim()) {
        (Shape::Text, text) => text.into(),
        (Shape::Flag, "1") => true.into(),
        (Shape::Flag, "0") => false.into(),
        (Shape::List, text) if !text.starts_with('[') => split_list(text).into(),
        (_, text) => text
            .parse::<toml::Value>()
            .ok()
            .and_then(|value| serde_json::to_value(value).ok())
            .unwrap_or_else(|| text.into()),
    };
    let (key, value) = match key.split_once('.') {
        Some((table, key)) => (table, serde_json::json!({ key: value })),
        None => (key, value),
    };
    Overrides::from_iter([(key.to_owned(), value)])
}

/// Splits at commas, except the ones inside a requirement such as `rich[a,b]>=13,<15`.
fn split_list(text: &str) -> Vec<String> {
    let mut items: Vec<String> = Vec::new();
    for piece in text.split(',').map(str::trim).filter(|piece| !piece.is_empty()) {
        match items.last_mut() {
            Some(last)
                if piece.starts_with(['<', '>', '=', '!', '~'])
                    || last.rfind('[') > last.rfind(']') =>
            {
                last.extend([",", piece]);
            }
            _ => items.push(piece.into()),
        }
    }
    items
}

fn merge(settings: &mut Overrides, layer: Overrides) {
    for (key, value) in layer {
        match (settings.get_mut(&key), value) {
            (Some(Json::Object(table)), Json::Object(more)) => merge(table, more),
            (_, value) => drop(settings.insert(key, value)),
        }
    }
}

/// `origin` starts each message.
pub(crate) fn parse<T: DeserializeOwned>(
    settings: Overrides,
    origin: &str,
) -> Result<T, SandboxError> {
    serde_path_to_error::deserialize(Json::Object(settings)).map_err(|error| {
        let (path, problem) = (error.path(), error.inner().to_string());
        SandboxError::Config(match suggestion(&problem) {
            Some(nearest) if problem.starts_with("unknown field") => {
                format!("{origin}unknown setting `{path}`; did you mean `{nearest}`?")
            }
            _ => format!("{origin}setting `{path}`: {}", problem.replace("variant", "choice")),
        })
    })
}

/// The nearest name, from serde's "unknown field `a`, expected one of `b`, `c`".
fn suggestion(problem: &str) -> Option<&str> {
    let mut names = problem.split('`').skip(1).step_by(2);
    let unknown = names.next()?.to_lowercase();
    let likeness =
        |name: &&str| strsim::sorensen_dice(&unknown, name) + strsim::jaro(&unknown, name);
    names.max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}
