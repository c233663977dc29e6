//! E2B's control plane: the calls that create a sandbox, and those about one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use bytes::Bytes;
use chrono::{DateTime, Utc};
use serde::Deserialize;
use serde_json::{Value as JsonValue, json};

use super::super::Daemon;
use super::super::error::{ApiError, Reply};
use super::super::hosted::Hosted;
use super::super::image::{Image, SKIP_LABEL};
use super::super::lifecycle::Reason;
use super::super::locate::{DEFAULT_LIFETIME, Place};
use super::super::record::{Narrowing, Record, cpu_count, from_now};
use super::super::tenant::{Tenant, Token};
use super::admit::Running;
use super::{App, body, snapshots};
use crate::{Detail, Unsaveable, Usage, workspace};

const MAX_FORKS: usize = 20;
/// Parts of a create that would be wrong to ignore.
const UNSUPPORTED: [&str; 5] = ["iam", "mcp", "network", "pausedRetentionSeconds", "volumeMounts"];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Create {
    #[serde(rename = "templateID")]
    template: Option<String>,
    timeout: Option<u32>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    cpu_count: Option<usize>,
    #[serde(rename = "allow_internet_access")]
    network: Option<bool>,
    auto_pause: Option<bool>,
    auto_resume: JsonValue,
    /// What only Pinfold's own clients ask for.
    pinfold: Narrowing,
    #[serde(flatten)]
    rest: serde_json::Map<String, JsonValue>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Options {
    timeout: Option<u32>,
    duration: Option<u32>,
    count: Option<usize>,
    pinfold: JsonValue,
}

pub(super) async fn create(
    State(daemon): App,
    Extension(tenant): Extension<Arc<Tenant>>,
    body: Bytes,
) -> Reply {
    let asked: Create = body::json(&body)?;
    // No sandbox here can be reached without a token.
    let harmless = [json!(null), json!({}), json!([]), json!({"allowPublicTraffic": false})];
    let is_set = |name: &&str| asked.rest.get(*name).is_some_and(|value| !harmless.contains(value));
    if let Some(name) = UNSUPPORTED.into_iter().find(is_set) {
        return Err(ApiError::unsupported(format_args!("`{name}`")));
    } else if asked.cpu_count.is_some_and(|count| count > cpu_count()) {
        return Err(ApiError::invalid(format!("this daemon has {} processors", cpu_count())));
    }
    let name = asked.template.ok_or_else(|| ApiError::invalid("`templateID` is missing"))?;
    let Image { record: origin, saves } = match daemon.template(&name) {
        Ok(template) => Image {
            record: Record { template: template.name.clone(), ..Record::default() },
            saves: Vec::new(),
        },
        Err(unknown) => snapshots::fetch(&daemon, &tenant, &name).await?.ok_or(unknown)?,
    };
    let narrowing =
        Narrowing { memory_mb: asked.memory_mb, network: asked.network, ..asked.pinfold };
    narrowing.check(&daemon.template(&origin.template)?.config)?;
    let metadata = asked.metadata.unwrap_or_default();
    let record = Record {
        id: daemon.new_id(),
        tenant: tenant.name.clone(),
        env: origin.env.into_iter().chain(asked.env_vars.unwrap_or_default()).collect(),
        asked: narrowing.or(origin.asked),
        started_at: Utc::now(),
        end_at: end_in(&daemon, asked.timeout)?,
        pause_on_timeout: asked.auto_pause.unwrap_or(false),
        resume_on_use: asked.auto_resume == true || asked.auto_resume["enabled"] == true,
        skip_unsaveable: metadata
            .get(SKIP_LABEL)
            .is_some_and(|value| value.eq_ignore_ascii_case("true")),
        metadata,
        ..origin
    };
    if record.pause_on_timeout {
        snapshots::check_room(&daemon, &tenant).await?;
    }
    let hosted = daemon.start(tenant, Image { record, saves }, 0).await?;
    Ok((StatusCode::CREATED, Json(grant(&hosted))).into_response())
}

pub(super) async fn connect(
    State(daemon): App,
    Extension(place): Extension<Place>,
    Running(hosted): Running,
    body: Bytes,
) -> Reply {
    let end_at = end_in(&daemon, body::json::<Options>(&body)?.timeout)?;
    let _pass = hosted.admit_call().await?;
    let is_resumed = matches!(place, Place::Resumed(_));
    {
        let mut record = hosted.record.lock();
        record.end_at = if is_resumed { end_at } else { record.end_at.max(end_at) };
    }
    Ok((if is_resumed { StatusCode::CREATED } else { StatusCode::OK }, Json(grant(&hosted)))
        .into_response())
}

pub(super) async fn info(Extension(place): Extension<Place>) -> Reply<Json<JsonValue>> {
    match place {
        Place::Here(hosted) => Ok(Json(hosted.record.lock().detail())),
        Place::Stored(record) => Ok(Json(record.detail())),
        _ => Err(ApiError::not_found("The sandbox")),
    }
}

/// One that was in the store has been deleted on the way here.
pub(super) async fn kill(
    State(daemon): App,
    Extension(place): Extension<Place>,
) -> Reply<StatusCode> {
    if let Place::Here(hosted) = place {
        daemon.end(&hosted, "killed").await;
        if let Some(moved) = hosted.fate().filter(|fate| fate.status == ApiError::MOVED) {
            return Err(moved.clone());
        }
    }
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn set_timeout(
    State(daemon): App,
    Running(hosted): Running,
    body: Bytes,
) -> Reply<StatusCode> {
    let timeout = body::json::<Options>(&body)?
        .timeout
        .ok_or_else(|| ApiError::invalid("`timeout` is missing"))?;
    let (end_at, _pass) = (end_in(&daemon, Some(timeout))?, hosted.admit_call().await?);
    hosted.record.lock().end_at = end_at;
    Ok(StatusCode::NO_CONTENT)
}

/// It never shortens a life.
pub(super) async fn refresh(
    State(daemon): App,
    Running(hosted): Running,
    body: Bytes,
) -> Reply<StatusCode> {
    let end_at = end_in(&daemon, body::json::<Options>(&body)?.duration)?;
    let _pass = hosted.admit_call().await?;
    let mut record = hosted.record.lock();
    record.end_at = record.end_at.max(end_at);
    Ok(StatusCode::NO_CONTENT)
}

/// One sample, taken now. The share of processor time is that since the last one.
pub(super) async fn metrics(Running(hosted): Running) -> Reply<Json<JsonValue>> {
    let tenant = Arc::clone(&hosted.tenant);
    let sample = async move {
        let _pass = hosted.admit_call().await?;
        let mut usage = Usage::default();
        let shells: Vec<_> =
            hosted.shells.lock().iter().map(|(kernel, _)| Arc::clone(kernel)).collect();
        for meter in
            hosted.kernels().iter().chain(&shells).filter_map(|kernel| kernel.meter.as_ref())
        {
            let Usage { memory, cpu } = meter.read().await?;
            usage = Usage {
                memory: usage.memory.saturating_add(memory),
                cpu: usage.cpu.saturating_add(cpu),
            };
        }
        let files = workspace::walk(&*hosted.workspace, "", |_, _| true).await?;
        let (cpu_before, read_at) =
            std::mem::replace(&mut *hosted.last_reading.lock(), (usage.cpu, Instant::now()));
        let available = read_at.elapsed() * cpu_count().try_into().unwrap_or(1);
        let now = Utc::now();
        Ok(Json(json!([{
            "timestamp": now,
            "timestampUnix": now.timestamp(),
            "cpuCount": cpu_count(),
            "cpuUsedPct": (100.0 * usage.cpu.saturating_sub(cpu_before).div_duration_f64(available)).min(100.0),
            "memUsed": usage.memory,
            "memTotal": crate::config::bytes(hosted.config.memory_mb),
            "memCache": 0,
            "diskUsed": files.iter().fold(0_u64, |total, (_, info)| total.saturating_add(info.size)),
            "diskTotal": crate::config::bytes(hosted.config.workspace_mb),
        }])))
    };
    tenant.spawn(sample).await?
}

/// The cells of its default context, in the form that `pinfold replay` reads.
pub(super) async fn history(Running(hosted): Running) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "application/json")], hosted.main.history.to_json(Detail::Full))
}

pub(super) async fn pause(State(daemon): App, Running(hosted): Running) -> Reply<StatusCode> {
    let tenant = Arc::clone(&hosted.tenant);
    snapshots::check_room(&daemon, &tenant).await?;
    let stillness = hosted.still(daemon.settings.drain_timeout()).await?;
    tenant.spawn(async move { daemon.suspend(&hosted, stillness, Reason::Pause).await }).await??;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn fork(State(daemon): App, Running(hosted): Running, body: Bytes) -> Reply {
    let Options { timeout, count, pinfold, .. } = body::json(&body)?;
    let (end_at, count) = (end_in(&daemon, timeout)?, count.unwrap_or(1));
    if !(1..=MAX_FORKS).contains(&count) {
        return Err(ApiError::invalid(format!("`count` must be from 1 to {MAX_FORKS}")));
    }
    let unsaveable = pinfold[SKIP_LABEL]
        .as_bool()
        .map_or(hosted.record.lock().unsaveable(), Unsaveable::skip_if);
    let tenant = Arc::clone(&hosted.tenant);
    let forks = async move {
        let (stillness, mut forks) =
            (hosted.still(daemon.settings.drain_timeout()).await?, Vec::new());
        while forks.len() < count {
            forks.push(match daemon.fork(&hosted, &stillness, end_at, unsaveable).await {
                Ok(twin) => json!({ "sandbox": grant(&twin) }),
                Err(error) if error.status == ApiError::MOVED => {
                    json!({"error": {"code": 503, "message": "the daemon is stopping"}})
                }
                Err(error) => {
                    json!({"error": {"code": error.status.as_u16(), "message": error.message}})
                }
            });
        }
        Ok((StatusCode::CREATED, Json(forks)).into_response())
    };
    tenant.spawn(forks).await?
}

fn end_in(daemon: &Daemon, timeout: Option<u32>) -> Reply<DateTime<Utc>> {
    let most = daemon.settings.max_lifetime;
    match timeout {
        Some(seconds) if seconds > most => {
            Err(ApiError::invalid(format!("`timeout` can be {most} seconds at most")))
        }
        _ => Ok(from_now(timeout.unwrap_or(DEFAULT_LIFETIME.min(most)))),
    }
}

fn grant(hosted: &Hosted) -> JsonValue {
    let mut grant = hosted.record.lock().detail();
    grant["envdAccessToken"] = hosted.tenant.token(&hosted.id, Token::Access).into();
    grant["trafficAccessToken"] = hosted.tenant.token(&hosted.id, Token::Traffic).into();
    grant
}
