//! The URLs of `download_url()` and `upload_url()`, which carry a signature and no sandbox's id.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::request::Parts;
use axum::http::{Method, Uri};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::super::Daemon;
use super::super::error::{ApiError, Reply};
use super::super::tenant::{Tenant, Token};
use super::{App, body};

/// Where a replica asks another whether a signature is of one of its sandboxes.
pub(super) const PROBE: &str = "/pinfold/v1/signer";
/// The whole path is hashed once for each sandbox.
const MAX_PATH: usize = 1024;

#[derive(Serialize, Deserialize)]
struct Signed {
    path: String,
    #[serde(default)]
    username: String,
    signature: String,
    signature_expiration: Option<i64>,
    #[serde(default)]
    write: bool,
}

/// The tenant and the sandbox whose token signed this request.
pub(super) async fn signer(daemon: &Daemon, request: &Parts) -> Option<(Arc<Tenant>, String)> {
    let signed = body::query(&request.uri).ok().filter(|_| request.uri.path() == "/files")?;
    let signed = Signed { write: request.method == Method::POST, ..signed };
    let mut found = find(daemon, &signed);
    if let Some(cluster) = daemon.cluster.as_ref().filter(|_| found.is_none()) {
        let signed = &signed;
        let ask = |url: String| async move {
            let probe =
                cluster.client.get(url + PROBE).query(signed).timeout(Duration::from_secs(2));
            probe.send().await.ok()?.json::<(String, String)>().await.ok()
        };
        let others = cluster.others(&daemon.store).await;
        let answers = futures_util::future::join_all(others.into_iter().map(ask)).await;
        let saved = daemon.store.unclaimed().await.unwrap_or_default();
        let saved = saved.iter().map(|record| (record.tenant.clone(), record.id.clone()));
        let is_signer = |(tenant, id): &(String, String)| {
            daemon.tenants.by_name(tenant).is_some_and(|tenant| signed.is_by(&tenant, id))
        };
        found = answers.into_iter().flatten().chain(saved).find(is_signer);
    }
    found.and_then(|(tenant, id)| Some((daemon.tenants.by_name(&tenant)?, id)))
}

pub(super) async fn probe(State(daemon): App, uri: Uri) -> Reply<Json<(String, String)>> {
    find(&daemon, &body::query(&uri)?).map(Json).ok_or_else(|| ApiError::not_found("Its signer"))
}

fn find(daemon: &Daemon, signed: &Signed) -> Option<(String, String)> {
    let hosted =
        daemon.hosted().into_iter().find(|hosted| signed.is_by(&hosted.tenant, &hosted.id))?;
    Some((hosted.tenant.name.clone(), hosted.id.clone()))
}

impl Signed {
    fn is_by(&self, tenant: &Tenant, id: &str) -> bool {
        let Self { path, username, signature, signature_expiration: expiry, write } = self;
        if path.len() + username.len() > MAX_PATH
            || expiry.is_some_and(|expiry| expiry < chrono::Utc::now().timestamp())
        {
            return false;
        }
        let (operation, token) =
            (if *write { "write" } else { "read" }, tenant.token(id, Token::Access));
        let expiry = expiry.map(|expiry| format!(":{expiry}")).unwrap_or_default();
        let digest = Sha256::digest(format!("{path}:{operation}:{username}:{token}{expiry}"));
        format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest))
            .as_bytes()
            .ct_eq(signature.as_bytes())
            .into()
    }
}
