//! A client of E2B's control plane, and the way to one sandbox's own services.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use reqwest::header::{HeaderMap, HeaderValue, RETRY_AFTER};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value as Json, json};

use super::{KEY_FILE, daemon_folder, http, random_hex};
use crate::{ApiKey, E2bConfig, SandboxError, SandboxdConfig};

/// A create may have to wait for packages or an image.
const REQUEST_TIMEOUT: Duration = Duration::from_mins(5);
const MAX_ATTEMPTS: u32 = 5;
/// All the waiting between the attempts of one call.
const MAX_WAIT: Duration = Duration::from_mins(1);
const MAX_REPLY: usize = 16 << 20;
/// The metadata by which a create whose reply was lost is found again.
const MARKER: &str = "pinfoldcreate";

#[derive(Clone)]
pub(crate) struct Api(Arc<Inner>);

struct Inner {
    service: &'static str,
    /// What to tell a user whose key is missing or refused.
    key_advice: &'static str,
    client: Client,
    url: Url,
    key: ApiKey,
    /// One address for all sandboxes, or else the domain under which each has its own.
    sandboxes: Result<Url, String>,
}

/// A sandbox's id, and the tokens for its services.
#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Grant {
    #[serde(rename = "sandboxID")]
    pub(super) id: String,
    envd_access_token: Option<String>,
    traffic_access_token: Option<String>,
    domain: Option<String>,
}

/// A sandbox, as the server describes it.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Description {
    #[serde(rename = "sandboxID")]
    pub(crate) id: String,
    #[serde(rename = "templateID", default)]
    pub(crate) template: String,
    #[serde(default)]
    pub(crate) state: String,
    #[serde(default)]
    pub(crate) started_at: String,
    #[serde(default)]
    pub(crate) end_at: String,
    #[serde(default)]
    metadata: BTreeMap<String, String>,
    allow_internet_access: Option<bool>,
}

impl Description {
    /// On E2B, a sandbox has it unless its creator said otherwise.
    pub(super) fn may_have_network(&self) -> bool {
        self.allow_internet_access != Some(false)
    }

    /// The metadata that its user gave it.
    pub(crate) fn labels(&self) -> impl Iterator<Item = (&String, &String)> {
        self.metadata.iter().filter(|(key, _)| *key != MARKER)
    }
}

/// A call that got no reply, or a reply that says no.
pub(super) struct Refusal {
    pub(super) status: Option<StatusCode>,
    /// Whether the server may have done what was asked.
    is_ambiguous: bool,
    /// `None` if trying again is no use. Zero leaves the time to us.
    retry_after: Option<Duration>,
    pub(super) error: SandboxError,
}

impl From<Refusal> for SandboxError {
    fn from(refusal: Refusal) -> Self {
        refusal.error
    }
}

impl Api {
    pub(super) fn e2b(config: &E2bConfig) -> Result<Self, SandboxError> {
        let url =
            config.api_url.clone().unwrap_or_else(|| format!("https://api.{}", config.domain));
        let sandboxes = config.sandbox_url.as_ref().map(|url| parse_url("e2b.sandbox_url", url));
        let sandboxes = sandboxes.transpose()?.ok_or_else(|| config.domain.clone());
        let advice = "set E2B_API_KEY, or `e2b.api_key`, to a valid key";
        Self::new("E2B", advice, parse_url("e2b.api_url", &url)?, config.api_key.clone(), sandboxes)
    }

    pub(crate) fn sandboxd(config: &SandboxdConfig) -> Result<Self, SandboxError> {
        let url = parse_url("sandboxd.url", &config.url)?;
        let generated = || {
            let file = daemon_folder().ok().filter(|_| http::is_loopback(&url))?.join(KEY_FILE);
            Some(ApiKey::new(&std::fs::read_to_string(file).ok()?))
        };
        let advice = "set PINFOLD_SANDBOXD_API_KEY, or `sandboxd.api_key`, to the daemon's key";
        Self::new(
            "sandboxd",
            advice,
            url.clone(),
            config.api_key.clone().or_else(generated),
            Ok(url.clone()),
        )
    }

    fn new(
        service: &'static str,
        key_advice: &'static str,
        url: Url,
        key: Option<ApiKey>,
        sandboxes: Result<Url, String>,
    ) -> Result<Self, SandboxError> {
        let key = key.filter(|key| !key.expose().is_empty() && secret(key.expose()).is_some());
        let key = key.ok_or_else(|| {
            SandboxError::unavailable(format!("there is no key for {service}"), key_advice)
        })?;
        let by_domain = parse_url("", "https://sandbox")?;
        let client = http::client(&[&url, sandboxes.as_ref().unwrap_or(&by_domain)])?;
        Ok(Self(Arc::new(Inner { service, key_advice, client, url, key, sandboxes })))
    }

    /// Creates one sandbox, and no more, whichever replies get lost.
    pub(super) async fn create(&self, mut settings: Json) -> Result<Grant, SandboxError> {
        let marker = random_hex(32);
        settings["metadata"][MARKER] = marker.as_str().into();
        let mut may_have_strays = false;
        let mut patience = Patience::new();
        let created = loop {
            let request = self.control(Method::POST, &["v2", "sandboxes"]);
            let reply = self.once(request.header("Idempotency-Key", &marker).json(&settings)).await;
            let refusal = match reply {
                Ok(reply) => break self.grant(reply).await,
                Err(refusal) => refusal,
            };
            may_have_strays |= refusal.is_ambiguous;
            if !patience.wait(&refusal).await {
                break Err(refusal.error);
            }
        };
        if may_have_strays || matches!(created, Err(SandboxError::Io(_))) {
            // Any that this misses has a short life anyway.
            let strays = self.list(Some(&format!("{MARKER}={marker}"))).await.unwrap_or_default();
            let is_stray = |each: &&Description| {
                each.metadata.get(MARKER) == Some(&marker)
                    && !created.as_ref().is_ok_and(|grant| grant.id == each.id)
            };
            for stray in strays.iter().filter(is_stray) {
                self.kill(&stray.id).await.ok();
            }
        }
        created
    }

    /// Also makes the sandbox live for at least `lifetime` more seconds, and resumes a paused one.
    pub(super) async fn connect(&self, id: &str, lifetime: u32) -> Result<Grant, SandboxError> {
        let request = || {
            let request = self.control(Method::POST, &["v2", "sandboxes", id, "connect"]);
            request.json(&json!({ "timeout": lifetime }))
        };
        self.grant(self.retrying(request).await?).await
    }

    /// Makes it live for at least so many more seconds. That neither shortens its life for other
    /// clients, as setting the timeout would, nor resumes it, as connecting would.
    pub(super) async fn refresh(&self, id: &str, seconds: u32) -> Result<(), SandboxError> {
        let request = || {
            let request = self.control(Method::POST, &["sandboxes", id, "refreshes"]);
            request.json(&json!({ "duration": seconds }))
        };
        Ok(self.retrying(request).await.map(drop)?)
    }

    pub(super) async fn describe(&self, id: &str) -> Result<Description, SandboxError> {
        let reply = self.retrying(|| self.control(Method::GET, &["sandboxes", id])).await?;
        Ok(self.json(reply).await?)
    }

    pub(super) async fn fork(&self, id: &str, settings: &Json) -> Result<Grant, SandboxError> {
        #[derive(Deserialize)]
        struct Forked {
            sandbox: Option<Grant>,
            #[serde(default)]
            error: Json,
        }
        let request = self.control(Method::POST, &["sandboxes", id, "fork"]).json(settings);
        let [Forked { sandbox, error }] = self.json(self.once(request).await?).await?;
        let problem = || self.scrub(error["message"].as_str().unwrap_or_default());
        sandbox.ok_or_else(|| SandboxError::unavailable(problem(), "try again"))
    }

    /// Returns whether there was such a sandbox.
    pub(crate) async fn kill(&self, id: &str) -> Result<bool, SandboxError> {
        match self.retrying(|| self.control(Method::DELETE, &["sandboxes", id])).await {
            Err(refusal) if refusal.status == Some(StatusCode::NOT_FOUND) => Ok(false),
            reply => Ok(reply.map(|_| true)?),
        }
    }

    /// All pages. `metadata` is a filter, as `key=value`.
    pub(crate) async fn list(
        &self,
        metadata: Option<&str>,
    ) -> Result<Vec<Description>, SandboxError> {
        const MAX_PAGES: usize = 10_000;
        let (mut all, mut token) = (Vec::new(), None::<String>);
        for _ in 0..MAX_PAGES {
            let query = [("metadata", metadata), ("nextToken", token.as_deref())];
            let page = self
                .retrying(|| self.control(Method::GET, &["v2", "sandboxes"]).query(&query))
                .await?;
            let next = page.headers().get("X-Next-Token").and_then(|next| next.to_str().ok());
            token = next.filter(|next| !next.is_empty()).map(String::from);
            all.extend(self.json::<Vec<Description>>(page).await?);
            if token.is_none() {
                break;
            }
        }
        Ok(all)
    }

    /// A request to the service on one of a sandbox's ports. It never carries the key.
    pub(super) fn service(
        &self,
        sandbox: &Grant,
        port: u16,
        method: Method,
        path: &str,
    ) -> RequestBuilder {
        let base = match &self.0.sandboxes {
            Ok(url) => url.as_str().trim_end_matches('/').into(),
            Err(domain) => {
                format!(
                    "https://{port}-{}.{}",
                    sandbox.id,
                    sandbox.domain.as_ref().unwrap_or(domain)
                )
            }
        };
        let tokens = [
            ("x-access-token", &sandbox.envd_access_token),
            ("e2b-traffic-access-token", &sandbox.traffic_access_token),
        ];
        let tokens = tokens
            .into_iter()
            .filter_map(|(name, token)| Some((name.parse().ok()?, secret(token.as_ref()?)?)));
        let request = self.0.client.request(method, format!("{base}{path}"));
        let request =
            request.header("E2b-Sandbox-Id", &sandbox.id).header("E2b-Sandbox-Port", port);
        request.headers(tokens.collect())
    }

    /// For a request that does no harm if it arrives twice.
    pub(super) async fn retrying(
        &self,
        request: impl Fn() -> RequestBuilder,
    ) -> Result<Response, Refusal> {
        let mut patience = Patience::new();
        loop {
            match self.once(request()).await {
                Err(refusal) if patience.wait(&refusal).await => {}
                reply => return reply,
            }
        }
    }

    pub(super) async fn once(&self, request: RequestBuilder) -> Result<Response, Refusal> {
        let Inner { service, url, key_advice, .. } = &*self.0;
        let unreachable = |cause: String, is_ambiguous| Refusal {
            status: None,
            is_ambiguous,
            retry_after: Some(Duration::ZERO),
            error: SandboxError::unavailable(
                format!(
                    "could not reach {service} at {}: {cause}",
                    url.origin().ascii_serialization()
                ),
                "check that it is running, and its address",
            ),
        };
        // Only the wait for a reply is limited, unless the request has a limit of its own.
        let (client, request) = request.build_split();
        let request = request.map_err(|error| unreachable(http::explain(&error), false))?;
        let patience = request.timeout().copied().unwrap_or(REQUEST_TIMEOUT);
        let reply = match tokio::time::timeout(patience, client.execute(request)).await {
            Ok(Ok(reply)) => reply,
            Ok(Err(error)) => return Err(unreachable(http::explain(&error), !error.is_connect())),
            Err(late) => {
                return Err(Refusal { retry_after: None, ..unreachable(late.to_string(), true) });
            }
        };
        let status = reply.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(reply);
        }
        let retry_after = retry_after(status, reply.headers());
        let body = tokio::time::timeout(Duration::from_secs(10), http::body(reply, 64 << 10)).await;
        let body = String::from_utf8_lossy(&body.ok().and_then(Result::ok).unwrap_or_default())
            .into_owned();
        let parsed = serde_json::from_str::<Json>(&body).unwrap_or_default();
        let message = self.scrub(parsed["message"].as_str().unwrap_or(&body));
        let is_gone = message.contains("was not found") || status == StatusCode::NOT_FOUND;
        let advice = match status.as_u16() {
            401 | 403 => key_advice,
            404 if message.contains("template") => "check the template's name",
            _ if is_gone => {
                "a sandbox that was killed, or is past its longest life, cannot come back: start a new one"
            }
            429 => "clean up some sandboxes, or try again later",
            500.. => "try again later",
            _ => "check the settings",
        };
        Err(Refusal {
            status: Some(status),
            is_ambiguous: status.is_server_error(),
            retry_after: retry_after.filter(|_| !is_gone),
            error: SandboxError::unavailable(
                format!("{service} answered {status}: {message}"),
                advice,
            ),
        })
    }

    pub(super) async fn json<T: DeserializeOwned>(&self, reply: Response) -> std::io::Result<T> {
        let body = tokio::time::timeout(REQUEST_TIMEOUT, http::body(reply, MAX_REPLY)).await??;
        serde_json::from_slice(&body).map_err(|error| {
            std::io::Error::other(
                self.scrub(&format!("{} sent a malformed reply: {error}", self.0.service)),
            )
        })
    }

    fn control(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.0.url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        let key = secret(self.0.key.expose())
            .map(|key| (reqwest::header::HeaderName::from_static("x-api-key"), key));
        self.0.client.request(method, url).headers(key.into_iter().collect())
    }

    async fn grant(&self, reply: Response) -> Result<Grant, SandboxError> {
        let mut grant: Grant = self.json(reply).await?;
        // Both go into a host name.
        let is_name = |text: &str| {
            !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
        };
        grant.domain = grant.domain.filter(|domain| is_name(domain));
        if is_name(&grant.id) {
            Ok(grant)
        } else {
            Err(std::io::Error::other(format!("{} sent a malformed id", self.0.service)).into())
        }
    }

    /// A server's text, fit to be shown: short, and without the key, which some servers echo.
    fn scrub(&self, text: &str) -> String {
        format!("{:.2000}", text.replace(self.0.key.expose(), "<key>").trim())
    }
}

struct Patience {
    attempts: u32,
    until: Instant,
}

impl Patience {
    fn new() -> Self {
        Self { attempts: 0, until: Instant::now() + MAX_WAIT }
    }

    /// Waits as long as the server asks. Returns whether to try again.
    async fn wait(&mut self, refusal: &Refusal) -> bool {
        self.attempts += 1;
        let backoff = Duration::from_millis(50 << self.attempts);
        let pause = refusal.retry_after.map(|asked| asked.max(backoff));
        let left = self.until.saturating_duration_since(Instant::now());
        let pause = pause.filter(|pause| self.attempts < MAX_ATTEMPTS && *pause < left);
        tokio::time::sleep(pause.unwrap_or_default()).await;
        pause.is_some()
    }
}

fn retry_after(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let is_passing = matches!(status.as_u16(), 429 | 502..=504);
    let seconds = header(RETRY_AFTER.as_str()).and_then(|seconds| seconds.trim().parse().ok());
    header("Should-Retry")
        .map_or(is_passing, |verdict| verdict == "true")
        .then(|| Duration::from_secs(seconds.unwrap_or(0)))
}

fn secret(text: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_str(text).ok()?;
    value.set_sensitive(true);
    Some(value)
}

fn parse_url(setting: &str, text: &str) -> Result<Url, SandboxError> {
    let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| {
        SandboxError::Config(format!(
            "`{setting}` must be a URL that starts with http:// or https://"
        ))
    })
}
