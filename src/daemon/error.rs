//! Refusals, in the forms that E2B's SDK reads.

use std::io::{self, ErrorKind};

use axum::Json;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde_json::json;

use crate::{Error, SandboxError};

pub(super) type Reply<T = Response> = Result<T, ApiError>;

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub(super) struct ApiError {
    pub(super) status: StatusCode,
    pub(super) message: String,
}

impl ApiError {
    /// The sandbox has left this daemon, and nothing was done. It never reaches a client: the
    /// request is routed again.
    pub(super) const MOVED: StatusCode = StatusCode::MISDIRECTED_REQUEST;

    pub(super) fn new(status: StatusCode, message: impl ToString + Copy) -> Self {
        Self { status, message: message.to_string() }
    }

    pub(super) fn invalid(message: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, &message)
    }

    pub(super) fn not_found(what: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, format_args!("{what} was not found"))
    }

    /// As E2B's proxy words it, which is how the SDK knows.
    pub(super) fn dead(why: &str) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, format_args!("The sandbox was not found: {why}"))
    }

    pub(super) fn unsupported(what: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, format_args!("{what} is not supported by sandboxd"))
    }

    pub(super) fn unavailable(message: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, &message)
    }

    pub(super) fn over_quota(message: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, &message)
    }

    /// The error as the Connect protocol has it.
    pub(super) fn to_connect(&self) -> serde_json::Value {
        let code = match self.status.as_u16() {
            400 => "invalid_argument",
            401 => "unauthenticated",
            403 => "permission_denied",
            404 => "not_found",
            408 => "deadline_exceeded",
            409 => "already_exists",
            413 | 429 | 507 => "resource_exhausted",
            501 => "unimplemented",
            502 | 503 => "unavailable",
            _ => "internal",
        };
        json!({"code": code, "message": self.message})
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let body = Json(json!({"code": self.status.as_u16(), "message": self.message}));
        let mut response = (self.status, body).into_response();
        let hint = match self.status {
            StatusCode::SERVICE_UNAVAILABLE => Some(("retry-after", "1")),
            // The SDK would otherwise try for seconds, and only the client can free its quota.
            StatusCode::TOO_MANY_REQUESTS | StatusCode::BAD_GATEWAY => {
                Some(("should-retry", "false"))
            }
            _ => None,
        };
        if let Some((name, value)) = hint {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        response.extensions_mut().insert(self);
        response
    }
}

impl From<io::Error> for ApiError {
    fn from(error: io::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => StatusCode::FORBIDDEN,
            ErrorKind::StorageFull | ErrorKind::FileTooLarge => StatusCode::INSUFFICIENT_STORAGE,
            ErrorKind::AlreadyExists
            | ErrorKind::DirectoryNotEmpty
            | ErrorKind::InvalidData
            | ErrorKind::InvalidFilename
            | ErrorKind::InvalidInput
            | ErrorKind::IsADirectory
            | ErrorKind::NotADirectory => StatusCode::BAD_REQUEST,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, &error)
    }
}

impl From<SandboxError> for ApiError {
    fn from(error: SandboxError) -> Self {
        match error {
            SandboxError::Config(_) | SandboxError::Unsaveable(_) => Self::invalid(error),
            SandboxError::Closed => Self::dead("it was killed"),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, &error),
        }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error {
            Error::Sandbox(error) => error.into(),
            Error::Interpreter(error) => Self::invalid(error),
        }
    }
}

impl From<object_store::Error> for ApiError {
    fn from(error: object_store::Error) -> Self {
        // Its text has the store's address, which is not for tenants.
        tracing::warn!(%error, "the store failed");
        Self::unavailable("the daemon's store cannot be reached; nothing was lost")
    }
}
