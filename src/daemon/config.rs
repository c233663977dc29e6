//! The daemon's flags, its config file and its templates.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::tenant::{TenantConfig, Tenants};
use crate::config::sources::{anchored, parse, read_toml};
use crate::packages::Requirement;
use crate::{Backend, Config, Overrides, SandboxBuilder, SandboxError, backend};

/// What E2B's SDKs ask for when they are given no template.
const E2B_TEMPLATES: [&str; 2] = ["base", "code-interpreter-v1"];
/// Settings that a client applies for itself, so that a template could not hold it to them.
const CLIENT_SETTINGS: [&str; 6] =
    ["allow_pickle", "authorized_imports", "dialect", "e2b", "rules", "sandboxd"];

/// Serve shared sandboxes through E2B's API.
#[derive(clap::Parser)]
#[command(
    name = "sandboxd",
    version,
    after_help = "The key comes from PINFOLD_SANDBOXD_API_KEY or the config file. Without one, it is generated."
)]
pub(super) struct Flags {
    /// The address to listen on [default: 127.0.0.1:49900]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// A TOML file of templates, tenants and these settings
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where saved sandboxes go: file://FOLDER or s3://BUCKET/PREFIX
    #[arg(long, value_name = "URL")]
    #[expect(clippy::doc_markdown, reason = "this is help text")]
    store: Option<String>,
    /// Be one of several replicas, which reach this one at this address
    #[arg(long, value_name = "URL", requires = "store")]
    advertise: Option<String>,
    /// Seconds that running steps get to finish, on SIGTERM or a pause [default: 30]
    #[arg(long, value_name = "SECONDS")]
    drain_timeout: Option<u32>,
    /// Log JSON, one object a line
    #[arg(long)]
    pub(super) log_json: bool,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Settings {
    pub(super) listen: SocketAddr,
    pub(super) store: Option<String>,
    pub(super) advertise: Option<String>,
    drain_timeout: u32,
    request_timeout: u32,
    /// The most seconds from now to which a sandbox's end can be set.
    pub(super) max_lifetime: u32,
    default_template: Option<String>,
    templates: BTreeMap<String, Overrides>,
    tenants: BTreeMap<String, TenantConfig>,
}

pub(super) struct Template {
    pub(super) name: String,
    pub(super) config: Config,
    /// The distributions that clients may add. `*` is any.
    install: Vec<String>,
}

pub(super) struct Templates {
    all: Vec<Arc<Template>>,
    default: Option<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            listen: ([127, 0, 0, 1], 49900).into(),
            store: None,
            advertise: None,
            drain_timeout: 30,
            request_timeout: 30,
            max_lifetime: 24 * 3600,
            default_template: None,
            templates: BTreeMap::new(),
            tenants: BTreeMap::new(),
        }
    }
}

impl Settings {
    pub(super) fn drain_timeout(&self) -> Duration {
        Duration::from_secs(self.drain_timeout.into())
    }

    /// How long a client may take over its headers, or go without sending or reading.
    pub(super) fn request_timeout(&self) -> Duration {
        Duration::from_secs(self.request_timeout.max(1).into())
    }
}

impl Flags {
    pub(super) fn load(self) -> Result<(Settings, Templates, Tenants), SandboxError> {
        let (table, origin) =
            self.config.as_deref().map(read_toml).transpose()?.unwrap_or_default();
        let mut settings: Settings = parse(table, &origin)?;
        settings.listen = self.listen.unwrap_or(settings.listen);
        settings.store = self.store.or(settings.store);
        settings.advertise = self.advertise.or(settings.advertise);
        settings.drain_timeout = self.drain_timeout.unwrap_or(settings.drain_timeout);

        let file = self.config.unwrap_or_default();
        let mut tables = std::mem::take(&mut settings.templates);
        if tables.is_empty() {
            tables.insert(
                E2B_TEMPLATES[0].into(),
                [("backend".into(), json!("wasm"))].into_iter().collect(),
            );
        }
        let default = settings.default_template.clone();
        let default =
            default.or_else(|| tables.keys().next().filter(|_| tables.len() == 1).cloned());
        if let Some(name) = default.as_ref().filter(|name| !tables.contains_key(*name)) {
            return Err(SandboxError::Config(format!(
                "{origin}`default_template` names no template: `{name}`"
            )));
        }
        let template = |(name, table)| Template::new(name, table, &file, &origin).map(Arc::new);
        let templates =
            Templates { all: tables.into_iter().map(template).collect::<Result<_, _>>()?, default };
        let tenants = std::mem::take(&mut settings.tenants);
        let tenants = Tenants::load(tenants, &file, settings.advertise.is_none())?;
        Ok((settings, templates, tenants))
    }
}

impl Template {
    fn new(
        name: String,
        mut table: Overrides,
        file: &Path,
        origin: &str,
    ) -> Result<Self, SandboxError> {
        let origin = format!("{origin}template `{name}`: ");
        let invalid = |problem: &str| SandboxError::Config(format!("{origin}{problem}"));
        if let Some(key) = CLIENT_SETTINGS.iter().find(|&&key| table.contains_key(key)) {
            return Err(invalid(&format!(
                "`{key}` is a client's setting, which a template cannot enforce"
            )));
        }
        let install = serde_json::from_value(table.remove("install").unwrap_or_else(|| json!([])))
            .map_err(|_| invalid("`install` is a list of names, or [\"*\"]"))?;
        // A client brings its own deadlines, and a daemon has thousands of histories.
        for (key, default) in
            [("timeout", Json::Null), ("wall_timeout", Json::Null), ("history_mb", json!(1))]
        {
            table.entry(key).or_insert(default);
        }
        let config: Config = parse(anchored(table, file, &origin)?, &origin)?;
        config.validate().map_err(|error| invalid(&error.to_string()))?;
        if matches!(config.backend, Backend::E2b | Backend::Sandboxd) {
            return Err(invalid("its backend must be auto, wasm, local or docker"));
        }
        Ok(Self { name, config, install })
    }

    /// Refuses what the template neither has nor lets clients add.
    pub(super) fn check_install(&self, requirements: &[String]) -> Result<(), SandboxError> {
        for requirement in requirements {
            let wanted = Requirement::parse(requirement)?;
            let covers = |allowed: &String| {
                allowed == "*" || Requirement::parse(allowed).is_ok_and(|each| each.covers(&wanted))
            };
            if !self.install.iter().chain(&self.config.packages).any(covers) {
                return Err(SandboxError::unavailable(
                    format!("the template `{}` does not allow installing `{wanted}`", self.name),
                    "add it to the template's `packages` or `install` in the daemon's config",
                ));
            }
        }
        Ok(())
    }
}

impl Templates {
    pub(super) fn get(&self, name: &str) -> Option<Arc<Template>> {
        let named = |name: &str| self.all.iter().find(|template| template.name == name);
        let default = || named(self.default.as_deref().filter(|_| E2B_TEMPLATES.contains(&name))?);
        named(name).or_else(default).cloned()
    }

    pub(super) fn names(&self) -> String {
        self.all.iter().map(|template| &*template.name).collect::<Vec<_>>().join(", ")
    }

    /// Tries each, so that a broken one stops the daemon and no client waits for a build. It also
    /// settles `auto`, which a client's narrower settings must not change.
    pub(super) async fn prepare(self) -> Result<Self, SandboxError> {
        let mut all = Vec::new();
        for template in &self.all {
            let (name, mut config) = (template.name.clone(), template.config.clone());
            let trial = SandboxBuilder::new(Config { warm: 0, ..config.clone() }).start().await;
            let mut trial = trial
                .map_err(|error| SandboxError::Config(format!("template `{name}`: {error}")))?;
            config.backend = Backend::named(trial.backend()).unwrap_or(config.backend);
            trial.cleanup().await.ok();
            tracing::info!(template = name, backend = %config.backend, "prepared a template");
            all.push(Arc::new(Template { name, config, install: template.install.clone() }));
        }
        Ok(Self { all, ..self })
    }

    pub(super) fn keep_warm(&self) {
        self.all.iter().for_each(|template| backend::keep_warm(&template.config));
    }
}
