//! Lists a tenant's sandboxes: those here, those on other replicas and those in the store.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{HeaderMap, Uri};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use chrono::{DateTime, Utc};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::Value as JsonValue;

use super::super::Daemon;
use super::super::error::{ApiError, Reply};
use super::super::forward::{HOPS, hops};
use super::super::record::Record;
use super::super::tenant::Tenant;
use super::{App, body};

const MAX_PAGE: usize = 100;
const NEXT_TOKEN: &str = "x-next-token";
const PEER_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Filter {
    metadata: Option<String>,
    state: Option<String>,
    template: Option<String>,
    started_after: Option<DateTime<Utc>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Paging {
    limit: Option<usize>,
    next_token: Option<String>,
    order: Option<String>,
}

/// The first items after a token, newest first unless the client asks otherwise. The token is the
/// last item's place, so a page is right even if earlier items have come or gone.
pub(super) struct Page<T> {
    items: BTreeMap<(i64, String), T>,
    after: Option<(i64, String)>,
    limit: usize,
    ascending: bool,
    has_more: bool,
}

pub(super) async fn list(
    State(daemon): App,
    Extension(tenant): Extension<Arc<Tenant>>,
    uri: Uri,
    headers: HeaderMap,
) -> Reply {
    let (filter, mut page): (Filter, _) = (body::query(&uri)?, Page::new(&body::query(&uri)?)?);
    // Each side is encoded twice more, inside the query's own encoding.
    let decode = |text: &str| {
        let once = percent_decode_str(text).decode_utf8_lossy();
        percent_decode_str(&once).decode_utf8_lossy().into_owned()
    };
    let pairs =
        filter.metadata.iter().flat_map(|pairs| pairs.split('&')).filter(|pair| !pair.is_empty());
    let labels: Vec<_> = pairs
        .map(|pair| pair.split_once('=').unwrap_or((pair, "")))
        .map(|(k, v)| (decode(k), decode(v)))
        .collect();
    let template = filter
        .template
        .as_ref()
        .map(|name| daemon.templates.get(name).map_or(name.clone(), |it| it.name.clone()));
    let mut offer = |record: &Record| {
        if record.tenant == tenant.name
            && labels.iter().all(|(key, value)| record.metadata.get(key) == Some(value))
            && filter
                .state
                .as_ref()
                .is_none_or(|states| states.split(',').any(|state| state == record.state()))
            && template.as_ref().is_none_or(|template| *template == record.template)
            && filter.started_after.is_none_or(|time| record.started_at > time)
        {
            page.offer(record.started_at, &record.id, || record.detail());
        }
    };

    // The store comes last, since that is where a sandbox goes that leaves a replica meanwhile.
    daemon.hosted().iter().for_each(|hosted| offer(&hosted.record.lock()));
    if hops(&headers) == 0 {
        let others = from_other_replicas(&daemon, &uri, &headers).await;
        for record in daemon.store.unclaimed().await? {
            if record.pause_on_timeout || !record.has_expired() {
                offer(&Record {
                    paused: record.paused || record.has_expired(),
                    ..(*record).clone()
                });
            }
        }
        for (details, has_more) in others {
            page.has_more |= has_more;
            for detail in details {
                let started = DateTime::deserialize(&detail["startedAt"]).unwrap_or_default();
                page.offer(started, detail["sandboxID"].as_str().unwrap_or_default(), || {
                    detail.clone()
                });
            }
        }
    }
    Ok(page.into_response())
}

/// Each one's page, and whether it has more. One that does not answer is left out.
async fn from_other_replicas(
    daemon: &Daemon,
    uri: &Uri,
    headers: &HeaderMap,
) -> Vec<(Vec<JsonValue>, bool)> {
    let Some(cluster) = &daemon.cluster else { return Vec::new() };
    let ask = |url: String| async move {
        let request =
            cluster.client.get(format!("{url}/v2/sandboxes?{}", uri.query().unwrap_or_default()));
        let request = request.header("x-api-key", headers.get("x-api-key")?).header(HOPS, 1);
        let Ok(reply) = request.timeout(PEER_TIMEOUT).send().await else {
            cluster.give_up_on(&daemon.store, &url).await;
            return None;
        };
        let has_more = reply.headers().contains_key(NEXT_TOKEN);
        Some((reply.json().await.ok()?, has_more))
    };
    let others = cluster.others(&daemon.store).await;
    futures_util::future::join_all(others.into_iter().map(ask))
        .await
        .into_iter()
        .flatten()
        .collect()
}

impl<T> Page<T> {
    pub(super) fn new(paging: &Paging) -> Reply<Self> {
        let parse = |token: &String| {
            let parsed =
                token.split_once('.').and_then(|(time, id)| Some((time.parse().ok()?, id.into())));
            parsed.ok_or_else(|| ApiError::invalid("`nextToken` is not one that this daemon gave"))
        };
        Ok(Self {
            items: BTreeMap::new(),
            after: paging
                .next_token
                .as_ref()
                .filter(|token| !token.is_empty())
                .map(parse)
                .transpose()?,
            limit: paging.limit.unwrap_or(MAX_PAGE).clamp(1, MAX_PAGE),
            ascending: paging.order.as_deref() == Some("asc"),
            has_more: false,
        })
    }

    /// `item` is called only if it gets a place, for now.
    pub(super) fn offer(&mut self, time: DateTime<Utc>, id: &str, item: impl FnOnce() -> T) {
        let key = (time.timestamp_micros() * if self.ascending { 1 } else { -1 }, id.to_owned());
        if self.after.as_ref().is_some_and(|after| key <= *after) || self.items.contains_key(&key) {
            return;
        } else if self.items.len() == self.limit {
            self.has_more = true;
            match self.items.last_entry() {
                Some(last) if key < *last.key() => drop(last.remove()),
                _ => return,
            }
        }
        self.items.insert(key, item());
    }
}

impl<T: serde::Serialize> IntoResponse for Page<T> {
    fn into_response(self) -> Response {
        let last = self.items.last_key_value().filter(|_| self.has_more);
        let token = last.map(|((time, id), _)| [(NEXT_TOKEN, format!("{time}.{id}"))]);
        (token, Json(self.items.into_values().collect::<Vec<_>>())).into_response()
    }
}
