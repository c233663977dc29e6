//! What the Rust benchmarks share.

use std::time::{Duration, Instant};

use pinfold::Result;

pub(crate) async fn time(
    runs: u32,
    mut work: impl AsyncFnMut() -> Result<()>,
) -> Result<Vec<Duration>> {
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
pub(crate) fn report(name: &str, operations: u32, times: &[Duration]) {
    let at = |percent: usize| times[times.len() * percent / 100] / operations;
    let mean =
        times.iter().sum::<Duration>() / u32::try_from(times.len()).unwrap_or(1) / operations;
    println!("{name:32} median {:>8.1?}   mean {mean:>8.1?}   p99 {:>8.1?}", at(50), at(99));
}

/// Anonymous memory and page tables.
pub(crate) fn private_kib(process: u32) -> std::io::Result<u64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status"))?;
    let lines =
        status.lines().filter(|line| line.starts_with("RssAnon:") || line.starts_with("VmPTE:"));
    Ok(lines.filter_map(|line| line.split_whitespace().nth(1)?.parse::<u64>().ok()).sum())
}
