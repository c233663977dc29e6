//! The code interpreter's contexts: more kernels on one sandbox's files.

use std::sync::Arc;

use axum::Json;
use axum::extract::Path;
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value as JsonValue, json};

use super::super::error::{ApiError, Reply};
use super::super::hosted::Hosted;
use super::super::kernel::{HOME, Kernel};
use super::super::record::ContextRecord;
use super::admit::Running;
use super::body;
use crate::backend::remote::random_hex;

#[derive(Deserialize)]
struct Create {
    language: Option<String>,
    cwd: Option<String>,
}

pub(super) async fn create(Running(hosted): Running, body: Bytes) -> Reply<Json<JsonValue>> {
    let Create { language, cwd } = body::json(&body)?;
    check_language(language.as_deref())?;
    let record =
        ContextRecord { id: random_hex(16), cwd: cwd.unwrap_or(HOME.into()), ..Default::default() };
    let (pass, tenant) = (hosted.admit_step().await?, Arc::clone(&hosted.tenant));
    let kernel =
        tenant.spawn(async move { (hosted.add_context(record, None).await, pass).0 }).await??;
    Ok(Json(describe(&kernel)))
}

pub(super) async fn list(Running(hosted): Running) -> Json<Vec<JsonValue>> {
    Json(hosted.kernels().iter().map(|kernel| describe(kernel)).collect())
}

pub(super) async fn restart(Running(hosted): Running, Path(id): Path<String>) -> Reply<Json<()>> {
    let (pass, kernel) = (hosted.admit_step().await?, find(&hosted, Some(&id))?);
    kernel.stop_turns();
    let restart = async move {
        let _pass = pass;
        Ok(Json(kernel.turn().await?.sandbox.restart().await?))
    };
    hosted.tenant.spawn(restart).await?
}

pub(super) async fn remove(Running(hosted): Running, Path(id): Path<String>) -> Reply<Json<()>> {
    let (pass, kernel) = (hosted.admit_step().await?, find(&hosted, Some(&id))?);
    if Arc::ptr_eq(&kernel, &hosted.main) {
        return Err(ApiError::unsupported("removing the default context"));
    }
    let tenant = Arc::clone(&hosted.tenant);
    let remove = async move {
        let _pass = pass;
        hosted.remove_context(&kernel).await;
    };
    tenant.spawn(remove).await.map(Json)
}

pub(super) fn find(hosted: &Hosted, id: Option<&str>) -> Reply<Arc<Kernel>> {
    let kernel = hosted.kernels().into_iter().find(|kernel| id.is_none_or(|id| kernel.id == id));
    kernel.ok_or_else(|| ApiError::not_found("The context"))
}

pub(super) fn check_language(language: Option<&str>) -> Reply<()> {
    match language.filter(|language| !language.trim().eq_ignore_ascii_case("python")) {
        Some(other) => Err(ApiError::unsupported(format_args!("the language {other:.50}"))),
        None => Ok(()),
    }
}

fn describe(kernel: &Kernel) -> JsonValue {
    json!({"id": kernel.id, "language": "python", "cwd": kernel.cwd})
}
