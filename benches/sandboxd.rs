//! One daemon under a bounded load on loopback, through the `sandboxd` backend:
//! `cargo bench --bench sandboxd`.

#[path = "../tests/support/daemon.rs"]
mod daemon;
mod timing;

use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use pinfold::{ApiKey, Backend, Config, Result, Sandbox, SandboxBuilder, Tool, Value};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::daemon::Daemon;
use self::timing::{private_kib, report, time};

const CLIENTS: usize = 4;
const CYCLES: u32 = 50_000;
const LIVE: u32 = 5000;
const BUSY: usize = 64;
const OTHER_KEY: &str = "e2b_ff";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).ok();
    let daemon = Daemon::start(&format!("tenants.other.api_key = '{OTHER_KEY}'"));
    let mut config = Config::default();
    config.backend = Backend::Sandboxd;
    daemon::point_at(&mut config, &daemon.url);

    let mut sandbox = start(&config).await?;
    report("small step", 1, &time(20_000, async || sandbox.run("1 + 1").await.map(drop)).await?);
    let calls = "for i in range(100):\n    echo(i)";
    report("tool call", 100, &time(200, async || sandbox.run(calls).await.map(drop)).await?);
    report("create, run, kill", 1, &time(2000, async || cycle(&config).await).await?);

    for round in 1..=5 {
        let (started, cycles) = (Instant::now(), stream::iter(0..CYCLES / 5));
        cycles.map(Ok).try_for_each_concurrent(CLIENTS, |_| cycle(&config)).await?;
        let rate = f64::from(CYCLES / 5) / started.elapsed().as_secs_f64();
        let (done, mib) = (round * CYCLES / 5, private_kib(daemon.pid)? >> 10);
        println!(
            "{done} cycles by {CLIENTS} clients: {rate:.0} a second, and the daemon has {mib} MiB"
        );
    }
    beside_busy_loops(&config).await?;
    many_at_once(&config, daemon.pid).await
}

async fn start(config: &Config) -> Result<Sandbox> {
    let echo = Tool::new(|call| call.bind(&["value"]).map(|[value]| value));
    SandboxBuilder::new(config.clone()).tool("echo", echo).start().await
}

async fn cycle(config: &Config) -> Result<()> {
    let mut sandbox = start(config).await?;
    assert_eq!(sandbox.run("1 + 1").await?.output, Value::Int(2));
    sandbox.cleanup().await
}

async fn beside_busy_loops(config: &Config) -> Result<()> {
    let mut other = config.clone();
    (other.sandboxd.api_key, other.timeout) = (Some(ApiKey::new(OTHER_KEY)), None);
    let mut loops = tokio::task::JoinSet::new();
    for _ in 0..BUSY {
        let mut sandbox = start(&other).await?;
        loops.spawn(async move { sandbox.run("while True: pass").await.is_ok() });
    }
    tokio::time::sleep(Duration::from_secs(1)).await;
    println!("while another tenant runs {BUSY} busy loops:");
    let mut sandbox = start(config).await?;
    report("  small step", 1, &time(1000, async || sandbox.run("1 + 1").await.map(drop)).await?);
    report("  create, run, kill", 1, &time(200, async || cycle(config).await).await?);
    loops.shutdown().await;
    Ok(())
}

async fn many_at_once(config: &Config, daemon: u32) -> Result<()> {
    let (before, mut alive) = (private_kib(daemon)?, Vec::new());
    let create = async || {
        let mut sandbox = start(config).await?;
        sandbox.run(&format!("mine = {}", alive.len())).await?;
        alive.push(sandbox);
        Ok(())
    };
    report("create and run, all kept alive", 1, &time(LIVE, create).await?);
    for (index, sandbox) in alive.iter_mut().enumerate() {
        assert_eq!(sandbox.run("mine").await?.output, index.into());
    }
    let each = (private_kib(daemon)? - before) / u64::from(LIVE);
    let maps = std::fs::read_to_string(format!("/proc/{daemon}/maps"))?.lines().count();
    println!(
        "{LIVE} sandboxes alive and connected: {each} KiB private each, {maps} memory maps in all"
    );
    for sandbox in &mut alive {
        sandbox.cleanup().await?;
    }
    Ok(())
}
