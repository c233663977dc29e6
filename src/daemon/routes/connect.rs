//! The little of the Connect protocol that `envd`'s clients use: its JSON codec over HTTP/1.1.

use axum::Json;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::{Buf, BufMut, Bytes};
use serde_json::{Value as JsonValue, json};

use super::super::error::{ApiError, Reply};

const STREAM_TYPE: &str = "application/connect+json";
const END_OF_STREAM: u8 = 2;

#[derive(Clone, Copy)]
pub(super) enum Style {
    Unary,
    Stream,
}

impl Style {
    /// `None` if the request is not a Connect call.
    pub(super) fn of(request: &Request) -> Option<Self> {
        let is_call = ["/filesystem.", "/process."]
            .iter()
            .any(|start| request.uri().path().starts_with(start));
        let is_stream =
            request.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind == STREAM_TYPE);
        is_call.then_some(if is_stream { Self::Stream } else { Self::Unary })
    }

    pub(super) fn refuse(self, error: &ApiError) -> Response {
        match self {
            // At E2B that comes from a proxy, which knows nothing of Connect.
            _ if error.status == StatusCode::BAD_GATEWAY => error.clone().into_response(),
            Self::Unary => (error.status, Json(error.to_connect())).into_response(),
            Self::Stream => stream(end(Some(error)).into()),
        }
    }
}

pub(super) fn stream(body: Body) -> Response {
    ([(header::CONTENT_TYPE, STREAM_TYPE)], body).into_response()
}

pub(super) fn message(content: &JsonValue) -> Bytes {
    envelope(0, content)
}

pub(super) fn end(error: Option<&ApiError>) -> Bytes {
    envelope(
        END_OF_STREAM,
        &error.map_or(json!({}), |error| json!({ "error": error.to_connect() })),
    )
}

/// The one message of a streaming call's request.
pub(super) fn sole_message(mut body: Bytes) -> Reply<Bytes> {
    match (body.try_get_u8(), body.try_get_u32()) {
        (Ok(0), Ok(size)) if size as usize <= body.len() => Ok(body.split_to(size as usize)),
        _ => Err(ApiError::invalid("the request is not a message of the Connect protocol")),
    }
}

fn envelope(flags: u8, content: &JsonValue) -> Bytes {
    let text = content.to_string();
    let mut envelope = vec![flags];
    envelope.put_u32(text.len().try_into().unwrap_or(u32::MAX));
    envelope.put_slice(text.as_bytes());
    envelope.into()
}
