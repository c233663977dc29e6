//! One sandbox's process: forked by a server, confined further, and killed when it is dropped.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process_group, prlimit};

use super::channel::Channel;
use super::procfs;
use super::seccomp;
use super::server::{Nursery, Server};
use super::watch::{Limits, Watch};
use crate::backend::framing::Message;
use crate::workspace::{Area, Folder};
use crate::{Fault, FrameKind, SandboxError, Value};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// Room beyond the memory limit for what is reserved but not resident, such as threads' stacks.
/// The OS refuses an allocation past it at once, so that is a `MemoryError` and not a kill.
const RESERVED_MEMORY: u64 = 1 << 30;
const MAX_OPEN_FILES: u64 = 1024;

pub(super) struct Process {
    pub(super) channel: Channel,
    pub(super) watch: Arc<Watch>,
    group: Group,
}

/// The child leads a process group that its descendants cannot leave.
struct Group {
    pid: Pid,
    server: Arc<Server>,
}

impl Process {
    pub(super) async fn start(
        nursery: &Arc<Nursery>,
        folder: &Arc<Folder>,
        limits: Limits,
    ) -> Result<Self, SandboxError> {
        let server = nursery.server().await?;
        let started =
            tokio::time::timeout(HANDSHAKE_TIMEOUT, Self::fork(nursery, server, folder, limits))
                .await;
        started.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(|error| {
            SandboxError::unavailable(
                format!("could not start a local sandbox: {error}"),
                "run `pinfold doctor`",
            )
        })
    }

    async fn fork(
        nursery: &Nursery,
        server: Arc<Server>,
        folder: &Arc<Folder>,
        limits: Limits,
    ) -> io::Result<Self> {
        let (spec, [workspace, temp]) =
            (&nursery.spec, [folder.path(Area::Work)?, folder.path(Area::Temp)?]);
        let packages = super::package_folder(folder)?;
        let ruleset = spec
            .support
            .map(|_| spec.grants.ruleset(&[&workspace, &temp], &[&server.sources, &packages]));
        let ruleset = ruleset.transpose()?.and_then(Option::<OwnedFd>::from);

        let (mut channel, theirs) = Channel::new(limits.frame)?;
        server.fork(&theirs.iter().chain(&ruleset).map(AsFd::as_fd).collect::<Vec<_>>())?;
        drop((theirs, ruleset));

        // Packages have run in the server, so even this is checked before it is used to kill.
        let pid = answer(&mut channel)
            .await?
            .as_i64()
            .and_then(|pid| Pid::from_raw(pid.try_into().ok().filter(|&pid| pid > 0)?));
        let pid = pid.filter(|&pid| {
            procfs::status(pid).is_ok_and(|status| status.parent == Some(server.pid))
        });
        let group = Group {
            pid: pid.ok_or_else(|| io::Error::other("it gave a wrong process id"))?,
            server,
        };

        let filters = spec
            .support
            .map(|support| seccomp::for_child(&spec.grants, support, group.pid.as_raw_pid()));
        let filters = filters.transpose()?.unwrap_or_default();
        let setup = Value::dict([
            (
                "filters",
                filters
                    .iter()
                    .map(|filter| Value::bytes(seccomp::to_bytes(filter)))
                    .collect::<Vec<_>>()
                    .into(),
            ),
            ("workspace", Value::from(&*workspace.to_string_lossy())),
            ("temp", Value::from(&*temp.to_string_lossy())),
        ]);
        channel.send(FrameKind::Request, 0, setup.encode(usize::MAX).map_err(io::Error::other)?)?;
        answer(&mut channel).await?;

        // Confinement is by thread, so one that a package started at the fork would have escaped it.
        let status = procfs::status(group.pid)?;
        if status.threads != 1 {
            return Err(io::Error::other(
                "a package starts threads when it is forked; install it with `install_packages`",
            ));
        }
        for (resource, limit) in [
            (Resource::Data, status.data + limits.memory + RESERVED_MEMORY),
            (Resource::Nofile, MAX_OPEN_FILES),
            (Resource::Core, 0),
        ] {
            let limit = Some(
                rustix::process::getrlimit(resource).maximum.map_or(limit, |ours| ours.min(limit)),
            );
            prlimit(Some(group.pid), resource, Rlimit { current: limit, maximum: limit })?;
        }
        let limits = Limits { memory: status.resident + limits.memory, ..limits };
        Ok(Self { channel, watch: Watch::start(group.pid, Arc::clone(folder), limits)?, group })
    }

    pub(super) fn is_alive(&self) -> bool {
        matches!(procfs::exit_status(self.group.pid), Ok(None))
    }

    pub(super) fn interrupt(&self) {
        kill_process_group(self.group.pid, Signal::INT).ok();
    }

    /// Why the channel has closed.
    pub(super) async fn cause_of_death(&self) -> Fault {
        // Descriptors close a moment before the process has a status.
        for _ in 0..100 {
            match (self.watch.verdict(), procfs::exit_status(self.group.pid)) {
                (Some(fault), _) => return fault,
                (None, Ok(Some(status))) => {
                    return Fault::Crashed(format!("it ended with {status}"));
                }
                (None, Ok(None)) => tokio::time::sleep(Duration::from_millis(5)).await,
                (None, Err(_)) => return Fault::Crashed("it was killed".into()),
            }
        }
        Fault::Crashed("it closed its connection to the host".into())
    }

    /// Kills it, and waits until it can no longer write a file.
    pub(super) async fn stop(mut self) {
        self.group.kill();
        let closed = async { while let Ok(Some(_)) = self.channel.receive().await {} };
        tokio::time::timeout(Duration::from_secs(5), closed).await.ok();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.watch.end();
    }
}

impl Group {
    fn kill(&self) {
        kill_process_group(self.pid, Signal::KILL).ok();
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.kill();
        self.server.reap(self.pid);
    }
}

/// The child's next answer during its set-up. If it fails instead, what it printed says why.
async fn answer(channel: &mut Channel) -> io::Result<Value> {
    let mut printed = String::new();
    while let Some(Message { kind, body, .. }) = channel.receive().await? {
        if kind == FrameKind::Done as u8 {
            return Value::decode(&body, 1 << 10).map_err(io::Error::other);
        } else if printed.len() < 4000 {
            printed += &String::from_utf8_lossy(&body);
        }
    }
    Err(io::Error::other(format!("its process ended. {}", printed.trim())))
}
