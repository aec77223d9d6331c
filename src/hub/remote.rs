//! Requests to the hub: what its answers mean, and which of them are worth another try.
//!
//! Invariant: the token goes only to the endpoint, never to where a redirect leads.

use std::sync::Arc;
use std::time::Duration;

use indicatif::ProgressBar;
use ureq::http::{Method, Request, Response};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::{File, is_commit};

const MOST_REDIRECTS: usize = 10;
/// Waits double from a second up to this, unless the hub names its own.
const LONGEST_BACKOFF: Duration = Duration::from_secs(8);
/// The hub counts requests over five minutes. A longer wait is left to the user.
const LONGEST_WAIT: Duration = Duration::from_secs(301);
const RETRIES_WHEN_BUSY: u32 = 5;
/// Fewer, since a machine with no network should say so soon.
const RETRIES_WHEN_UNREACHABLE: u32 = 2;

#[derive(Clone)]
pub(super) struct Remote {
    pub agent: Agent,
    pub endpoint: String,
    pub token: Option<String>,
    pub shows_progress: bool,
    pub sleep: fn(Duration),
}

/// What the hub itself said about a file. Invariant: `commit` and the ETag are safe as file names.
pub(super) struct Answer {
    /// It is always given with contents.
    pub commit: Option<String>,
    /// `None` if there is no such file.
    pub contents: Option<Contents>,
}

pub(super) struct Contents {
    pub etag: String,
    pub size_bytes: Option<u64>,
}

/// Why the hub said nothing about a file.
#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("{0}")]
    Unreachable(String),
    /// It is overloaded, or a transfer broke off.
    #[error("{cause}\nhelp: try again later")]
    Busy { cause: String, wait: Option<Duration> },
    /// A 404 without the hub's reason, as a proxy or any other server would give.
    #[error("{0}")]
    UnexplainedNotFound(String),
    #[error("{0}")]
    NoSuchRevision(String),
    #[error("{0}")]
    Refused(String),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Retries {
    Never,
    Some,
}

pub(super) fn agent(patience: Duration, proxy: Option<ureq::Proxy>) -> Agent {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but is far quicker to build")]
    let cryptography = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(cryptography);
    let config = Agent::config_builder()
        .user_agent(concat!("tensmith/", env!("CARGO_PKG_VERSION")))
        .tls_config(tls.build())
        .proxy(proxy)
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_resolve(Some(patience))
        .timeout_connect(Some(patience))
        .timeout_per_read(Some(patience));
    config.build().into()
}

impl Remote {
    pub(super) fn describe(&self, file: &File, retries: Retries) -> Result<Answer, Failure> {
        let mut failures = 0;
        loop {
            match self.describe_once(file) {
                Err(failure) if retries == Retries::Some && self.waits_after(&failure, failures) => {
                    failures += 1
                }
                outcome => return outcome,
            }
        }
    }

    fn describe_once(&self, file: &File) -> Result<Answer, Failure> {
        let response = self.request(Method::HEAD, file, 0)?;
        let commit = header(&response, "x-repo-commit").filter(|commit| is_commit(commit)).map(str::to_owned);
        if is_commit(file.revision) && commit.as_ref().is_some_and(|commit| commit != file.revision) {
            return Err(self.not_a_hub(&format!("with another commit than {}", file.revision)));
        }
        if response.status() == 404 && header(&response, "x-error-code") == Some("EntryNotFound") {
            return Ok(Answer { commit, contents: None });
        }
        self.check(&response)?;
        let etag = header(&response, "x-linked-etag").or_else(|| header(&response, "etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let is_name = |etag: &&str| !etag.is_empty() && etag.chars().all(|c| c.is_alphanumeric() || c == '-');
        let Some(etag) = etag.filter(|etag| is_name(etag) && commit.is_some()) else {
            return Err(self.not_a_hub("with no commit or no usable ETag"));
        };
        let length = header(&response, "content-length").filter(|_| response.status().is_success());
        let size_bytes = header(&response, "x-linked-size").or(length).and_then(|size| size.parse().ok());
        Ok(Answer { commit, contents: Some(Contents { etag: etag.to_owned(), size_bytes }) })
    }

    /// Asks for the contents from `first_byte` on. The server may send them all.
    pub(super) fn get(&self, file: &File, first_byte: u64) -> Result<Response<Body>, Failure> {
        let mut response = self.request(Method::GET, file, first_byte)?;
        if response.status() == 416 {
            response = self.request(Method::GET, file, 0)?;
        }
        self.check(&response)?;
        let is_encoded = header(&response, "content-encoding").is_some_and(|encoding| encoding != "identity");
        if is_encoded || !matches!(response.status().as_u16(), 200 | 206) {
            return Err(self.not_a_hub("with something other than the file"));
        }
        Ok(response)
    }

    /// If `failure`, after so many `earlier` ones, is worth another try, waits until it is time for that.
    pub(super) fn waits_after(&self, failure: &Failure, earlier: u32) -> bool {
        let backoff = LONGEST_BACKOFF.min(Duration::from_secs(1 << earlier));
        let (wait, retries) = match failure {
            Failure::Busy { wait, .. } => (wait.unwrap_or(backoff), RETRIES_WHEN_BUSY),
            Failure::Unreachable(_) => (backoff, RETRIES_WHEN_UNREACHABLE),
            _ => return false,
        };
        if earlier >= retries || wait > LONGEST_WAIT {
            return false;
        }
        let notice = if self.shows_progress { ProgressBar::new_spinner() } else { ProgressBar::hidden() };
        notice.set_message(format!("trying {} again in {} s", self.endpoint, wait.as_secs()));
        (self.sleep)(wait);
        notice.finish_and_clear();
        true
    }

    fn request(&self, method: Method, file: &File, first_byte: u64) -> Result<Response<Body>, Failure> {
        let revision = escaped(file.revision).replace('/', "%2F");
        let mut url =
            format!("{}/{}/resolve/{revision}/{}", self.endpoint, escaped(file.repo), escaped(file.path));
        for _ in 0..=MOST_REDIRECTS {
            let mut request =
                Request::builder().method(&method).uri(&url).header("accept-encoding", "identity");
            if let Some(token) = self.token.as_ref().filter(|_| origin(&url) == origin(&self.endpoint)) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if first_byte > 0 {
                request = request.header("range", format!("bytes={first_byte}-"));
            }
            let unreachable =
                |cause: &dyn std::fmt::Display| format!("cannot reach {}: {cause}", origin(&url));
            let request = request.body(()).map_err(|cause| Failure::Refused(unreachable(&cause)))?;
            let response =
                self.agent.run(request).map_err(|cause| Failure::Unreachable(unreachable(&cause)))?;
            if !response.status().is_redirection() {
                return Ok(response);
            }
            let Some(next) = header(&response, "location").map(|location| resolved(&url, location)) else {
                break;
            };
            // The redirect to a large file's store is what describes the file. The store knows no commits.
            let leaves_hub = origin(&next) != origin(&url) && header(&response, "x-repo-commit").is_some();
            if method == Method::HEAD && (leaves_hub || header(&response, "x-linked-etag").is_some()) {
                return Ok(response);
            }
            url = next;
        }
        Err(Failure::Refused(format!("the redirects of {} lead nowhere", self.endpoint)))
    }

    fn check(&self, response: &Response<Body>) -> Result<(), Failure> {
        let answer = format!("{} answers {}", self.endpoint, response.status());
        let refusal = || {
            format!(
                "{answer}\nhelp: check the repository and the revision; a private or gated one needs HF_TOKEN"
            )
        };
        Err(match (response.status().as_u16(), header(response, "x-error-code")) {
            (200..400, _) => return Ok(()),
            (_, Some("RevisionNotFound")) => Failure::NoSuchRevision(refusal()),
            (404, None) => {
                Failure::UnexplainedNotFound(format!("{answer}, and not as a hub does\n{CHECK_ROUTE}"))
            }
            (408 | 429 | 500.., _) => Failure::Busy { cause: answer, wait: requested_wait(response) },
            _ => Failure::Refused(refusal()),
        })
    }

    pub(super) fn not_a_hub(&self, how: &str) -> Failure {
        Failure::Refused(format!("{} does not answer as a hub does, but {how}\n{CHECK_ROUTE}", self.endpoint))
    }
}

const CHECK_ROUTE: &str = "help: check HF_ENDPOINT, and any proxy on the way";

/// From `RateLimit: "NAME";r=REMAINING;t=SECONDS` if no request remains, or else from `Retry-After`.
fn requested_wait(response: &Response<Body>) -> Option<Duration> {
    let limit = |key: &str| -> Option<u32> {
        let mut fields = header(response, "ratelimit")?.split([';', ',']);
        fields.find_map(|field| field.trim().strip_prefix(key))?.parse().ok()
    };
    let until_reset = limit("t=").filter(|_| limit("r=") == Some(0));
    let seconds = until_reset.or_else(|| header(response, "retry-after")?.parse().ok())?;
    // The server may have rounded down.
    Some(Duration::from_secs(u64::from(seconds) + 1))
}

/// Where a redirect from `url` to `location` leads.
fn resolved(url: &str, location: &str) -> String {
    let base = if location.starts_with("http://") || location.starts_with("https://") {
        ""
    } else if location.starts_with("//") {
        &url[..url.find("//").unwrap_or(0)]
    } else if location.starts_with('/') {
        origin(url)
    } else {
        let path = url.split('?').next().unwrap_or(url);
        &path[..path.rfind('/').map_or(0, |slash| slash + 1)]
    };
    format!("{base}{location}")
}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The scheme, host and port.
fn origin(url: &str) -> &str {
    url.match_indices('/').nth(2).map_or(url, |(end, _)| &url[..end])
}

fn escaped(path: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte);
    path.bytes()
        .map(|byte| if is_plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") })
        .collect()
}
