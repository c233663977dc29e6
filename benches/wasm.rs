//! The Wasm backend's costs through the Rust API, with default settings: `cargo bench`.

use std::time::{Duration, Instant};

use pinfold::{Backend, Result, Sandbox, Tool, Value};

const SMALL_STEP: &str = "n = n + 1\nn * 2";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut sandbox = start().await?;
    sandbox.run("n = 0").await?;
    report("small step", 1, &time(20_000, async || sandbox.run(SMALL_STEP).await.map(drop)).await?);

    let calls = "for i in range(1000):\n    echo(i)";
    report("tool call", 1000, &time(100, async || sandbox.run(calls).await.map(drop)).await?);

    sandbox.run("blocks = [bytes([i % 251]) * 2**20 for i in range(500)]").await?;
    report(
        "small step, holding 500 MiB",
        1,
        &time(200_000, async || sandbox.run(SMALL_STEP).await.map(drop)).await?,
    );
    sandbox.cleanup().await?;

    let cycle = async || {
        let mut sandbox = start().await?;
        assert_eq!(sandbox.run("1 + 1").await?.output, Value::Int(2));
        sandbox.cleanup().await
    };
    report("create, run, close", 1, &time(5000, cycle).await?);

    many_at_once(2000).await
}

async fn start() -> Result<Sandbox> {
    let echo = Tool::new(|call| call.bind(&["value"]).map(|[value]| value));
    Sandbox::builder().backend(Backend::Wasm).tool("echo", echo).start().await
}

async fn many_at_once(count: u32) -> Result<()> {
    let before = private_kib()?;
    let mut alive = Vec::new();
    let create = async || {
        let mut sandbox = start().await?;
        sandbox.run(&format!("mine = {}", alive.len())).await?;
        alive.push(sandbox);
        Ok(())
    };
    report("create and run, all kept alive", 1, &time(count, create).await?);
    for (index, sandbox) in alive.iter_mut().enumerate() {
        assert_eq!(sandbox.run("mine").await?.output, index.into());
    }
    println!(
        "{count} sandboxes alive: {} KiB private each",
        (private_kib()? - before) / u64::from(count)
    );
    Ok(())
}

async fn time(runs: u32, mut work: impl AsyncFnMut() -> Result<()>) -> Result<Vec<Duration>> {
    let mut times = Vec::new();
    for _ in 0..runs {
        let started = Instant::now();
        work().await?;
        times.push(started.elapsed());
    }
    times.sort();
    Ok(times)
}

/// The mean includes the checkpoints, which the median hides.
fn report(name: &str, operations: u32, times: &[Duration]) {
    let at = |percent: usize| times[times.len() * percent / 100] / operations;
    let mean =
        times.iter().sum::<Duration>() / u32::try_from(times.len()).unwrap_or(1) / operations;
    println!("{name:32} median {:>8.1?}   mean {mean:>8.1?}   p99 {:>8.1?}", at(50), at(99));
}

/// Anonymous memory and page tables.
fn private_kib() -> std::io::Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let lines =
        status.lines().filter(|line| line.starts_with("RssAnon:") || line.starts_with("VmPTE:"));
    Ok(lines.filter_map(|line| line.split_whitespace().nth(1)?.parse::<u64>().ok()).sum())
}
