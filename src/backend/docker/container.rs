//! Creates containers with safe settings, and makes sure that they go away.
//!
//! The relay exits when its stdin closes, and the engine then removes the container. So cleanup
//! needs nothing of this process: closing its connection is enough, and the OS does that.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use bollard::Docker;
use bollard::container::{AttachContainerResults, LogOutput};
use bollard::models::{
    ContainerCreateBody, ContainerCreateResponse, ContainerUpdateBody, HostConfig,
    HostConfigLogConfig, Mount, MountType, ResourcesUlimits,
};
use bollard::query_parameters::{
    AttachContainerOptions, ListContainersOptions, RemoveContainerOptions, WaitContainerOptions,
};
use futures_util::StreamExt;

use super::engine;
use crate::{Config, DockerConfig, SandboxError};

/// On every container, with the host process's id as its value.
const LABEL: &str = "pinfold.host-pid";
const NOBODY: u32 = 65534;
/// The relay, the gateway, IPython, and a value on its way through them.
const OVERHEAD_MB: u32 = 256;
const CPU_PERIOD_US: i64 = 100_000;
/// Longer than any start takes.
const ABANDONED_AFTER: Duration = Duration::from_mins(10);

pub(super) struct Container {
    docker: Docker,
    id: String,
    memory: i64,
}

impl Container {
    pub(super) async fn start(
        docker: &Docker,
        image: &str,
        config: &Config,
    ) -> Result<(Self, AttachContainerResults), SandboxError> {
        let (uid, gid) = user();
        let tmpfs = |size_mb: u32| {
            format!(
                "rw,exec,nosuid,nodev,size={}m,nr_inodes={},uid={uid},gid={gid},mode=700",
                size_mb.max(1),
                64 + 256 * u64::from(size_mb)
            )
        };
        let folders = [
            ("/workspace", config.workspace_mb),
            ("/tmp", config.workspace_mb),
            ("/run/pinfold", 16),
            ("/packages", 16 << 10),
        ];
        // Files in a tmpfs count as the container's memory. The relay watches the code's own.
        let memory_mb = [config.memory_mb, config.workspace_mb, config.max_value_mb, OVERHEAD_MB];
        let memory = memory_mb.into_iter().map(i64::from).sum::<i64>() << 20;
        let threads = config.docker.cpus.ceil().clamp(1.0, 8.0);

        let is_stranger =
            !config.mounts.is_empty() && (uid == NOBODY || maps_users(docker).await?);
        let mounts = config.mounts.iter().map(|mount| bind(mount, is_stranger));
        let body = ContainerCreateBody {
            user: Some(format!("{uid}:{gid}")),
            working_dir: Some("/run/pinfold".into()),
            env: Some(vec![
                "HOME=/tmp".into(),
                "LANG=C.UTF-8".into(),
                "TZ=UTC".into(),
                "USER=sandbox".into(),
                format!("OMP_NUM_THREADS={threads}"),
                format!("OPENBLAS_NUM_THREADS={threads}"),
            ]),
            host_config: Some(HostConfig {
                network_mode: Some(if config.network { "bridge" } else { "none" }.into()),
                tmpfs: Some(folders.map(|(path, size_mb)| (path.into(), tmpfs(size_mb))).into()),
                mounts: Some(mounts.collect::<Result<_, _>>()?),
                memory: Some(memory),
                memory_swap: Some(memory),
                ..confined(&config.docker)
            }),
            ..attached(image)
        };
        let (id, streams) = launch(docker, body).await?;
        Ok((Self { docker: docker.clone(), id, memory }, streams))
    }

    /// Makes room for files that are not the code's own.
    pub(super) async fn add_memory(&mut self, bytes: usize) -> Result<(), SandboxError> {
        self.memory = self.memory.saturating_add(bytes.try_into().unwrap_or(i64::MAX));
        let limits = ContainerUpdateBody {
            memory: Some(self.memory),
            memory_swap: Some(self.memory),
            ..Default::default()
        };
        self.docker
            .update_container(&self.id, limits)
            .await
            .map_err(engine::failed("raise the memory limit"))
    }

    /// Returns once it is gone.
    pub(super) async fn remove(&self) {
        remove(&self.docker, &self.id).await;
    }
}

impl Drop for Container {
    /// Only makes it sooner, for a relay that its code has managed to stall.
    fn drop(&mut self) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let (docker, id) = (self.docker.clone(), std::mem::take(&mut self.id));
            runtime.spawn(async move { remove(&docker, &id).await });
        }
    }
}

/// All that a program in an image prints, errors included.
pub(super) async fn output_of(
    docker: &Docker,
    image: &str,
    command: &[&str],
) -> Result<String, SandboxError> {
    let host_config =
        HostConfig { network_mode: Some("none".into()), ..confined(&DockerConfig::default()) };
    let entrypoint = Some(command.iter().map(ToString::to_string).collect());
    let body = ContainerCreateBody {
        entrypoint,
        user: Some(NOBODY.to_string()),
        host_config: Some(host_config),
        ..attached(image)
    };
    let (id, streams) = launch(docker, body).await?;
    let chunks = streams.output.take(100).take_until(tokio::time::sleep(Duration::from_mins(1)));
    let text =
        |chunk: Result<LogOutput, _>| chunk.map(|chunk| chunk.to_string()).unwrap_or_default();
    let printed = chunks.map(text).collect().await;
    remove(docker, &id).await;
    Ok(printed)
}

/// Removes containers whose host was killed between creating and starting them. Having never run,
/// they could not remove themselves.
pub(super) async fn sweep(docker: Docker) {
    let filters = HashMap::from([
        ("label".into(), vec![LABEL.into()]),
        ("status".into(), vec!["created".into()]),
    ]);
    let options = ListContainersOptions { all: true, filters: Some(filters), ..Default::default() };
    let cutoff = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .saturating_sub(ABANDONED_AFTER)
        .as_secs();
    for container in docker.list_containers(Some(options)).await.unwrap_or_default() {
        if let (Some(id), Some(created)) = (container.id, container.created)
            && created.unsigned_abs() < cutoff
        {
            remove(&docker, &id).await;
        }
    }
}

fn attached(image: &str) -> ContainerCreateBody {
    ContainerCreateBody {
        image: Some(image.into()),
        labels: Some([(LABEL.into(), std::process::id().to_string())].into()),
        open_stdin: Some(true),
        stdin_once: Some(true),
        attach_stdin: Some(true),
        attach_stdout: Some(true),
        attach_stderr: Some(true),
        ..Default::default()
    }
}

#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_precision_loss,
    reason = "a share of a CPU is approximate"
)]
fn confined(config: &DockerConfig) -> HostConfig {
    HostConfig {
        auto_remove: Some(true),
        readonly_rootfs: Some(true),
        cap_drop: Some(vec!["ALL".into()]),
        security_opt: Some(vec!["no-new-privileges".into()]),
        pids_limit: Some(config.pids.into()),
        cpu_period: Some(CPU_PERIOD_US),
        cpu_quota: Some((config.cpus * CPU_PERIOD_US as f64) as i64),
        ulimits: Some(vec![ResourcesUlimits {
            name: Some("core".into()),
            soft: Some(0),
            hard: Some(0),
        }]),
        runtime: config.runtime.clone(),
        // Or the engine would write every value and every secret in the channel to disk.
        log_config: Some(HostConfigLogConfig { typ: Some("none".into()), config: None }),
        ..Default::default()
    }
}

/// The host's user, so that files in mounts are theirs, but never root.
fn user() -> (u32, u32) {
    match rustix::process::geteuid() {
        uid if uid.is_root() => (NOBODY, NOBODY),
        uid => (uid.as_raw(), rustix::process::getegid().as_raw()),
    }
}

/// Whether a container's user is someone else to the host, as on a rootless engine.
async fn maps_users(docker: &Docker) -> Result<bool, SandboxError> {
    let options = docker.info().await.map_err(engine::failed("describe itself"))?.security_options;
    Ok(options.iter().flatten().any(|each| ["name=rootless", "name=userns"].contains(&&**each)))
}

/// `is_stranger` says that the container's user is not the host's.
fn bind(mount: &crate::Mount, is_stranger: bool) -> Result<Mount, SandboxError> {
    let (source, target) = mount.resolve()?;
    let (metadata, needed) = (source.metadata()?, if mount.writable { 0o7 } else { 0o5 });
    if is_stranger && metadata.uid() != NOBODY && metadata.mode() & needed != needed {
        let problem = format!(
            "a container never runs as root, and its user could not use `{}`",
            source.display()
        );
        return Err(SandboxError::unavailable(
            problem,
            format!(
                "open the folder to all, or on an engine that runs as root give it to user {NOBODY}"
            ),
        ));
    }
    Ok(Mount {
        typ: Some(MountType::BIND),
        source: Some(source.to_string_lossy().into()),
        target: Some(Path::new("/workspace").join(target).to_string_lossy().into()),
        read_only: Some(!mount.writable),
        ..Default::default()
    })
}

/// In a task of its own, so that a caller who gives up cannot leave a container half started.
async fn launch(
    docker: &Docker,
    body: ContainerCreateBody,
) -> Result<(String, AttachContainerResults), SandboxError> {
    let docker = docker.clone();
    let launching = tokio::spawn(Box::pin(async move {
        let ContainerCreateResponse { id, warnings } = docker.create_container(None, body).await?;
        let all = AttachContainerOptions {
            stream: true,
            stdin: true,
            stdout: true,
            stderr: true,
            ..Default::default()
        };
        let started = async {
            // Without a cgroup controller, the engine drops a limit and only warns.
            if let Some(error) = warnings.into_iter().find(|each| each.contains("discarded")) {
                return Err(bollard::errors::Error::DockerStreamError { error });
            }
            let streams = docker.attach_container(&id, Some(all)).await?;
            docker.start_container(&id, None).await.map(|_| streams)
        };
        match started.await {
            Ok(streams) => Ok((id, streams)),
            Err(error) => {
                remove(&docker, &id).await;
                Err(error)
            }
        }
    }));
    launching.await.map_err(std::io::Error::from)?.map_err(engine::failed("start a container"))
}

async fn remove(docker: &Docker, id: &str) {
    let forcibly = RemoveContainerOptions { force: true, v: true, ..Default::default() };
    // It fails if the engine is already removing the container by itself.
    if docker.remove_container(id, Some(forcibly)).await.is_err() {
        let mut removed =
            docker.wait_container(id, Some(WaitContainerOptions { condition: "removed".into() }));
        tokio::time::timeout(Duration::from_secs(10), removed.next()).await.ok();
    }
}
