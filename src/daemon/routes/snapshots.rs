//! Snapshots: saved states that stay in the store, and serve as templates.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::extract::{Path, State};
use axum::http::{StatusCode, Uri};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use bytes::Bytes;
use chrono::{DateTime, Utc};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::{Value as JsonValue, json};

use super::super::Daemon;
use super::super::error::{ApiError, Reply};
use super::super::image::Image;
use super::super::record::Record;
use super::super::tenant::Tenant;
use super::admit::Running;
use super::listing::Page;
use super::{App, body};
use crate::backend::remote::random_hex;

/// It is a part of the stored format.
#[derive(Serialize, Deserialize)]
struct Snapshot {
    id: String,
    name: Option<String>,
    taken: DateTime<Utc>,
    sandbox: Record,
}

#[derive(Deserialize)]
struct Named {
    name: Option<String>,
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
}

pub(super) async fn create(State(daemon): App, Running(hosted): Running, body: Bytes) -> Reply {
    let Named { name, .. } = body::json(&body)?;
    if name.as_ref().is_some_and(|name| name.len() > 200 || daemon.templates.get(name).is_some()) {
        return Err(ApiError::invalid(
            "a snapshot's name has at most 200 bytes, and is not a template's",
        ));
    }
    let tenant = Arc::clone(&hosted.tenant);
    check_room(&daemon, &tenant).await?;
    let take = async move {
        let stillness = hosted.still(daemon.settings.drain_timeout()).await?;
        let unsaveable = hosted.record.lock().unsaveable();
        let image = hosted.capture(&stillness, 0, unsaveable).await?;
        drop(stillness);
        let id = format!("snap{}", random_hex(20));
        let (base, described) =
            (format!("{}/{id}", folder(&hosted.tenant)), describe(&id, name.as_ref()));
        daemon
            .store
            .put_image(&base, image, |sandbox| Snapshot { id, name, taken: Utc::now(), sandbox })
            .await?;
        hosted.tenant.saves.fetch_add(1, Ordering::Relaxed);
        Ok((StatusCode::CREATED, Json(described)).into_response())
    };
    tenant.spawn(take).await?
}

pub(super) async fn list(
    State(daemon): App,
    Extension(tenant): Extension<Arc<Tenant>>,
    uri: Uri,
) -> Reply {
    let (Named { name, sandbox }, mut page) = (body::query(&uri)?, Page::new(&body::query(&uri)?)?);
    for snapshot in all(&daemon, &tenant).await? {
        if (name.is_none() || name == snapshot.name)
            && sandbox.as_ref().is_none_or(|id| *id == snapshot.sandbox.id)
        {
            page.offer(snapshot.taken, &snapshot.id, || {
                describe(&snapshot.id, snapshot.name.as_ref())
            });
        }
    }
    Ok(page.into_response())
}

pub(super) async fn delete(
    State(daemon): App,
    Extension(tenant): Extension<Arc<Tenant>>,
    Path(name): Path<String>,
) -> Reply<StatusCode> {
    let snapshot =
        find(&daemon, &tenant, &name).await?.ok_or_else(|| ApiError::not_found("The snapshot"))?;
    for part in ["record", "state"] {
        daemon.store.delete(&format!("{}/{}.{part}", folder(&tenant), snapshot.id).into()).await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

/// The snapshot with this id, or the latest with this name.
pub(super) async fn fetch(daemon: &Daemon, tenant: &Tenant, name: &str) -> Reply<Option<Image>> {
    let Some(Snapshot { id, sandbox, .. }) = find(daemon, tenant, name).await? else {
        return Ok(None);
    };
    daemon.store.get_image(&format!("{}/{id}", folder(tenant)), sandbox).await.map(Some)
}

/// Refuses a tenant that has as many snapshots and paused sandboxes as it may.
pub(super) async fn check_room(daemon: &Daemon, tenant: &Tenant) -> Reply<()> {
    // Counting takes a listing of the store, so it waits until there could be too many.
    if tenant.saves.load(Ordering::Relaxed) < tenant.max_saved {
        return Ok(());
    }
    let paused = daemon
        .store
        .unclaimed()
        .await?
        .iter()
        .filter(|each| each.paused && each.tenant == tenant.name)
        .count();
    let saves = paused + daemon.store.list(&folder(tenant)).await?.len() / 2;
    tenant.saves.store(saves, Ordering::Relaxed);
    if saves < tenant.max_saved {
        return Ok(());
    }
    Err(ApiError::over_quota(format!(
        "this tenant may have {} snapshots and paused sandboxes (`max_saved`)",
        tenant.max_saved
    )))
}

async fn find(daemon: &Daemon, tenant: &Tenant, name: &str) -> Reply<Option<Snapshot>> {
    if name.bytes().all(|byte| byte.is_ascii_alphanumeric())
        && let Some(snapshot) =
            daemon.store.read(&format!("{}/{name:.100}.record", folder(tenant)).into()).await?
    {
        return Ok(Some(snapshot));
    }
    let named = all(daemon, tenant)
        .await?
        .into_iter()
        .filter(|snapshot| snapshot.name.as_deref() == Some(name));
    Ok(named.max_by_key(|snapshot| snapshot.taken))
}

async fn all(daemon: &Daemon, tenant: &Tenant) -> Reply<Vec<Snapshot>> {
    let mut objects = daemon.store.list(&folder(tenant)).await?;
    objects.retain(|object| object.location.extension() == Some("record"));
    let reads = stream::iter(objects)
        .map(|object| async move { daemon.store.read(&object.location).await });
    let snapshots: Vec<Option<Snapshot>> = reads.buffer_unordered(16).try_collect().await?;
    Ok(snapshots.into_iter().flatten().collect())
}

/// By a digest, so that no tenant's name can lead into another's folder.
fn folder(tenant: &Tenant) -> String {
    format!("v1/snapshots/{:.32}", blake3::hash(tenant.name.as_bytes()).to_hex().as_str())
}

fn describe(id: &str, name: Option<&String>) -> JsonValue {
    json!({"snapshotID": id, "names": name.into_iter().collect::<Vec<_>>()})
}
