//! Reads what a client sends, within its limits of size and time.

use std::io::Read;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Query;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use bytes::Bytes;
use flate2::read::MultiGzDecoder;
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout, timeout_at};

use super::super::error::{ApiError, Reply};
use super::super::tenant::{Share, Tenant};

/// A slower sender runs out of time in the end.
const LEAST_BYTES_PER_SECOND: u32 = 16 << 10;
const INFLATED_AT_ONCE: u64 = 256 << 10;
const DISCARD_TIME: Duration = Duration::from_secs(2);

/// The whole body, decoded, and its share of the tenant's memory for requests.
pub(super) async fn read(
    headers: &HeaderMap,
    body: Body,
    tenant: &Tenant,
    limit: usize,
    patience: Duration,
) -> Reply<(Bytes, Share)> {
    let too_large = move || {
        let message = format!("the request is larger than the limit of {} KiB", limit >> 10);
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, &message)
    };
    let declared = headers
        .get(header::CONTENT_LENGTH)
        .and_then(|size| size.to_str().ok()?.parse::<u64>().ok());
    if declared.is_some_and(|size| size > limit as u64) {
        return Err(refuse(body, too_large()));
    }
    let (mut share, mut whole) = (tenant.request_bytes.take(0)?, Vec::new());
    let (mut chunks, mut deadline) = (body.into_data_stream(), Instant::now() + patience);
    loop {
        let chunk = timeout_at(deadline.min(Instant::now() + patience), chunks.next()).await;
        let chunk = chunk.map_err(|_| {
            ApiError::new(StatusCode::REQUEST_TIMEOUT, "the request came too slowly")
        })?;
        let Some(chunk) = chunk.transpose().map_err(ApiError::invalid)? else { break };
        let fits = if whole.len() + chunk.len() > limit {
            Err(too_large())
        } else {
            share.grow(chunk.len())
        };
        if let Err(error) = fits {
            return Err(refuse(Body::from_stream(chunks), error));
        }
        deadline += Duration::from_secs(chunk.len() as u64) / LEAST_BYTES_PER_SECOND;
        whole.extend_from_slice(&chunk);
    }
    match headers.get(header::CONTENT_ENCODING).map(axum::http::HeaderValue::as_bytes) {
        None | Some(b"identity") => Ok((whole.into(), share)),
        Some(b"gzip") => {
            let inflate = async move {
                let (mut decoder, mut plain) = (MultiGzDecoder::new(&whole[..]), Vec::new());
                while plain.len() <= limit {
                    let mut piece = (&mut decoder).take(INFLATED_AT_ONCE);
                    match piece.read_to_end(&mut plain).map_err(ApiError::invalid)? {
                        0 => return Ok((plain.into(), share)),
                        size => share.grow(size)?,
                    }
                }
                Err(too_large())
            };
            tenant.spawn(inflate).await?
        }
        Some(_) => Err(ApiError::unsupported("that Content-Encoding")),
    }
}

/// Goes on reading for a moment. A client that is cut off as it sends never sees the reply.
pub(super) fn refuse(body: Body, error: ApiError) -> ApiError {
    let discard = body.into_data_stream().take_while(|chunk| std::future::ready(chunk.is_ok()));
    tokio::spawn(timeout(DISCARD_TIME, discard.count()));
    error
}

/// No body at all is an empty object.
pub(super) fn json<T: DeserializeOwned>(body: &[u8]) -> Reply<T> {
    let text = if body.is_empty() { b"{}" } else { body };
    let mut parser = serde_json::Deserializer::from_slice(text);
    let parsed = serde_path_to_error::deserialize(&mut parser).map_err(|error| error.to_string());
    let parsed =
        parsed.and_then(|parsed| parser.end().map(|()| parsed).map_err(|error| error.to_string()));
    parsed.map_err(|problem| ApiError::invalid(format!("the request is malformed: {problem:.500}")))
}

pub(super) fn query<T: DeserializeOwned>(uri: &Uri) -> Reply<T> {
    Query::try_from_uri(uri)
        .map(|Query(query)| query)
        .map_err(|error| ApiError::invalid(error.body_text()))
}
