//! A real `sandboxd` on loopback, which ends with the test's process.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use pinfold::{ApiKey, Config};

pub(crate) const KEY: &str = "e2b_0123456789abcdef";

/// Runs the daemon until its stdin closes, which happens however the test ends.
const KEEPER: &str = r#"folder=$1; shift; "$@" 2>"$folder/log" & echo $! >"$folder/pid"
read _; kill $! 2>/dev/null; wait; rm -rf -- "$folder""#;

pub(crate) struct Daemon {
    pub(crate) url: String,
    pub(crate) pid: u32,
    folder: PathBuf,
    keeper: Child,
}

impl Daemon {
    pub(crate) fn start(config: &str) -> Self {
        let folder = tempfile::tempdir().unwrap().keep();
        std::fs::write(folder.join("config.toml"), config).unwrap();
        let mut keeper = Command::new("sh");
        keeper.args(["-c", KEEPER, "keeper"]).arg(&folder).arg(env!("CARGO_BIN_EXE_sandboxd"));
        keeper
            .args(["--listen", "127.0.0.1:0", "--log-json", "--config"])
            .arg(folder.join("config.toml"));
        keeper.env("PINFOLD_SANDBOXD_API_KEY", KEY).env("PINFOLD_DATA_DIR", &folder);
        let keeper = keeper.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
        let mut daemon = Self { url: String::new(), pid: 0, folder, keeper };

        let deadline = Instant::now() + Duration::from_mins(10);
        while daemon.url.is_empty() {
            std::thread::sleep(Duration::from_millis(10));
            let log = daemon.log();
            assert!(Instant::now() < deadline && !log.contains(r#""level":"ERROR""#), "{log}");
            let entries =
                log.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
            daemon.url.extend(
                entries.filter_map(|entry| Some(format!("http://{}", entry["address"].as_str()?))),
            );
        }
        daemon.pid =
            std::fs::read_to_string(daemon.folder.join("pid")).unwrap().trim().parse().unwrap();
        daemon
    }

    pub(crate) fn log(&self) -> String {
        std::fs::read_to_string(self.folder.join("log")).unwrap_or_default()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.keeper.wait().unwrap();
    }
}

/// Has both remote backends use the server at this address.
pub(crate) fn point_at(config: &mut Config, url: &str) {
    (config.sandboxd.url, config.sandboxd.api_key) = (url.into(), Some(ApiKey::new(KEY)));
    (config.e2b.api_url, config.e2b.sandbox_url) = (Some(url.into()), Some(url.into()));
    config.e2b.api_key = Some(ApiKey::new(KEY));
}
