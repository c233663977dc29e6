//! `sandboxd`: shared sandboxes behind E2B's API, and behind a websocket for Pinfold's own clients.

mod cluster;
mod command;
mod config;
mod drain;
mod error;
mod forward;
mod hosted;
mod image;
mod kernel;
mod lifecycle;
mod locate;
mod metrics;
mod outbox;
mod record;
mod routes;
mod server;
mod store;
mod tenant;
mod upkeep;

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::IsTerminal;
use std::sync::Arc;

use clap::Parser;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing_subscriber::EnvFilter;

use self::cluster::Cluster;
use self::config::{Flags, Settings, Templates};
use self::hosted::Hosted;
use self::metrics::Metrics;
use self::store::Store;
use self::tenant::Tenants;
use crate::SandboxError;
use crate::backend::remote::random_hex;

/// How many digits of a sandbox's id name the run of the daemon that created it.
const REPLICA_DIGITS: usize = 10;

struct Daemon {
    /// Names this run.
    replica: String,
    settings: Settings,
    templates: Templates,
    tenants: Tenants,
    sandboxes: Mutex<HashMap<String, Arc<Hosted>>>,
    store: Store,
    /// `None` for a daemon that is on its own.
    cluster: Option<Cluster>,
    metrics: Metrics,
    draining: CancellationToken,
    /// What has to finish before the process does.
    tasks: TaskTracker,
}

/// Runs the daemon with these arguments, the first being its name. Returns its exit status.
pub fn main(args: impl IntoIterator<Item = OsString>) -> u8 {
    let flags = Flags::parse_from(args);
    let filter =
        EnvFilter::try_from_env("PINFOLD_LOG").unwrap_or_else(|_| "warn,pinfold=info".into());
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    let logs = logs.with_writer(std::io::stderr).with_ansi(std::io::stderr().is_terminal());
    if flags.log_json {
        logs.json().flatten_event(true).init();
    } else {
        logs.init();
    }

    let outcome = tokio::runtime::Runtime::new().map_err(SandboxError::from).and_then(|runtime| {
        let outcome = runtime.block_on(run(flags));
        runtime.shutdown_background();
        outcome
    });
    outcome.inspect_err(|error| tracing::error!("{error}")).map_or(2, |()| 0)
}

async fn run(flags: Flags) -> Result<(), SandboxError> {
    let (settings, templates, tenants) = flags.load()?;
    let listener = server::listen(settings.listen)?;
    let replica = random_hex(REPLICA_DIGITS);
    let daemon = Arc::new(Daemon {
        store: Store::open(settings.store.as_deref(), &replica, settings.advertise.is_some())?,
        cluster: settings.advertise.as_deref().map(Cluster::new).transpose()?,
        templates: templates.prepare().await?,
        replica,
        settings,
        tenants,
        sandboxes: Mutex::default(),
        metrics: Metrics::new(),
        draining: CancellationToken::new(),
        tasks: TaskTracker::new(),
    });
    server::serve(daemon, listener).await
}

impl Daemon {
    fn new_id(&self) -> String {
        format!("{}{}", self.replica, random_hex(16))
    }

    fn hosted(&self) -> Vec<Arc<Hosted>> {
        self.sandboxes.lock().values().cloned().collect()
    }
}
