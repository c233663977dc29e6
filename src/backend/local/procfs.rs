//! What `/proc` says about a sandbox's processes.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use rustix::process::Pid;

pub(super) struct Status {
    pub(super) parent: Option<Pid>,
    pub(super) threads: u64,
    /// Bytes in memory or swap that no file on disk backs.
    pub(super) resident: u64,
    /// Bytes that count toward `RLIMIT_DATA`.
    pub(super) data: u64,
}

pub(super) fn status(pid: Pid) -> io::Result<Status> {
    let text = read(pid, "status")?;
    Ok(Status {
        parent: sum(&text, &["PPid"]).try_into().ok().and_then(Pid::from_raw),
        threads: sum(&text, &["Threads"]),
        resident: sum(&text, &["RssAnon", "RssShmem", "VmSwap"]) << 10,
        data: sum(&text, &["VmData"]) << 10,
    })
}

/// Like [`Status::resident`], with each shared page split among those that share it. It is slower.
pub(super) fn proportional_size(pid: Pid) -> io::Result<u64> {
    Ok(sum(&read(pid, "smaps_rollup")?, &["Pss_Anon", "Pss_Shmem", "SwapPss"]) << 10)
}

/// How a process ended, while its parent has not collected it yet.
pub(super) fn exit_status(pid: Pid) -> io::Result<Option<ExitStatus>> {
    const EXIT_CODE: usize = 49;
    let fields = stat(pid)?;
    let code = fields.get(EXIT_CODE).filter(|_| fields[0] == "Z");
    Ok(code.and_then(|code| code.parse().ok()).map(ExitStatus::from_raw))
}

/// The time that it has used, with that of the children that it has waited for.
pub(super) fn cpu_time(pid: Pid) -> io::Result<Duration> {
    const FIRST_TIME: usize = 11;
    let fields = stat(pid)?;
    let times =
        fields.iter().skip(FIRST_TIME).take(4).filter_map(|ticks| ticks.parse::<u64>().ok());
    Ok(Duration::from_millis(times.sum::<u64>() * 1000 / rustix::param::clock_ticks_per_second()))
}

/// The fields from the state on, which follows the name.
fn stat(pid: Pid) -> io::Result<Vec<String>> {
    let text = read(pid, "stat")?;
    Ok(text.rsplit(')').next().unwrap_or_default().split_whitespace().map(String::from).collect())
}

/// The process and its descendants, or the first `limit` and a few more.
pub(super) fn family(pid: Pid, limit: usize) -> Vec<Pid> {
    let mut family = vec![pid];
    let mut next = 0;
    while let Some(member) = family.get(next).filter(|_| family.len() <= limit) {
        for thread in
            std::fs::read_dir(format!("/proc/{member}/task")).into_iter().flatten().flatten()
        {
            let children =
                std::fs::read_to_string(thread.path().join("children")).unwrap_or_default();
            family.extend(
                children.split_whitespace().filter_map(|child| Pid::from_raw(child.parse().ok()?)),
            );
        }
        next += 1;
    }
    family
}

/// The space taken by files that the process holds open although they have been deleted.
pub(super) fn unlinked_size(pid: Pid) -> u64 {
    let open = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let files = open.filter_map(|entry| entry.path().metadata().ok());
    let unlinked: std::collections::BTreeMap<_, _> = files
        .filter(|file| file.is_file() && file.nlink() == 0)
        .map(|file| (file.ino(), file.len()))
        .collect();
    unlinked.into_values().fold(0, u64::saturating_add)
}

/// A process can give itself a name that is not UTF-8.
fn read(pid: Pid, file: &str) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/{file}"))?).into_owned())
}

fn sum(text: &str, keys: &[&str]) -> u64 {
    let fields =
        text.lines().filter_map(|line| line.split_once(':')).filter(|(key, _)| keys.contains(key));
    fields.filter_map(|(_, value)| value.split_whitespace().next()?.parse::<u64>().ok()).sum()
}
