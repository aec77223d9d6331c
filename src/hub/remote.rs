//! The two requests that a download takes: which version a file has, and its contents.
//!
//! Invariant: the token goes only to the endpoint, never to where a redirect leads.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use ureq::http::{Method, Request, Response};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::File;
use super::cache::is_commit;
use crate::files::Malformed;

const MOST_REDIRECTS: usize = 10;

pub(super) struct Remote {
    pub(super) agent: Agent,
    pub(super) endpoint: String,
    pub(super) token: Option<String>,
    pub(super) shows_progress: bool,
}

/// One version of a file. Invariant: `commit` and `etag` are safe as file names.
pub(super) struct Version {
    pub(super) commit: String,
    pub(super) etag: String,
    size_bytes: Option<u64>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    /// The hub gave no answer about the file, so a cached one may stand.
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Refused(String),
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
    /// The file's current version, or `None` if the repository lacks it.
    pub(super) fn describe(&self, file: &File) -> Result<Option<Version>, Failure> {
        // The redirect to a large file's store is what carries its version.
        let describes = |response: &Response<Body>| header(response, "x-linked-etag").is_some();
        let response = self.request(Method::HEAD, file, describes)?;
        if response.status() == 404 && header(&response, "x-error-code").is_none_or(|c| c == "EntryNotFound")
        {
            return Ok(None);
        }
        self.check(&response)?;
        let commit = header(&response, "x-repo-commit").filter(|commit| is_commit(commit));
        let etag = header(&response, "x-linked-etag").or_else(|| header(&response, "etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let is_name = |etag: &&str| !etag.is_empty() && etag.chars().all(|c| c.is_alphanumeric() || c == '-');
        let (Some(commit), Some(etag)) = (commit, etag.filter(is_name)) else {
            let help = "help: check HF_ENDPOINT, and any proxy on the way";
            return Err(Failure::Unreachable(format!(
                "{} does not answer as a hub does\n{help}",
                self.endpoint
            )));
        };
        let size = if response.status().is_success() { "content-length" } else { "x-linked-size" };
        let size_bytes = header(&response, size).and_then(|size| size.parse().ok());
        Ok(Some(Version { commit: commit.to_owned(), etag: etag.to_owned(), size_bytes }))
    }

    pub(super) fn copy(&self, file: &File, version: &Version, out: &mut dyn Write) -> Result<(), Malformed> {
        let response = self.request(Method::GET, &File { revision: &version.commit, ..*file }, |_| false)?;
        self.check(&response)?;
        let bar = match version.size_bytes.filter(|_| self.shows_progress) {
            Some(size_bytes) => ProgressBar::new(size_bytes),
            None => ProgressBar::hidden(),
        };
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}")?;
        let bar = bar.with_style(style).with_message(file.path.to_owned());
        let copied = io::copy(&mut bar.wrap_read(response.into_body().into_reader()), out);
        bar.finish_and_clear();
        match (copied, version.size_bytes) {
            (Ok(got), Some(due)) if got != due => {
                Err(format!("{got} bytes of {due} arrived\nhelp: try again"))
            }
            (Err(cause), _) => Err(format!("the transfer broke off ({cause})\nhelp: try again")),
            _ => Ok(()),
        }
        .map_err(Malformed::from)
    }

    /// Follows redirects until one `suffices`.
    fn request(
        &self,
        method: Method,
        file: &File,
        suffices: impl Fn(&Response<Body>) -> bool,
    ) -> Result<Response<Body>, Failure> {
        let (repo, revision) = (escaped(file.repo), escaped(file.revision).replace('/', "%2F"));
        let mut url = format!("{}/{repo}/resolve/{revision}/{}", self.endpoint, escaped(file.path));
        for _ in 0..=MOST_REDIRECTS {
            let unreachable = |cause| Failure::Unreachable(format!("cannot reach {}: {cause}", origin(&url)));
            let mut request = Request::builder().method(method.clone()).uri(&url);
            if let Some(token) = self.token.as_ref().filter(|_| origin(&url) == origin(&self.endpoint)) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            let request = request.body(()).map_err(|cause| unreachable(cause.to_string()))?;
            let response = self.agent.run(request).map_err(|cause| unreachable(cause.to_string()))?;
            if !response.status().is_redirection() || suffices(&response) {
                return Ok(response);
            }
            url = match header(&response, "location") {
                Some(path) if path.starts_with('/') => format!("{}{path}", origin(&url)),
                Some(other) => other.to_owned(),
                None => break,
            };
        }
        Err(Failure::Unreachable(format!("the redirects of {} lead nowhere", self.endpoint)))
    }

    fn check(&self, response: &Response<Body>) -> Result<(), Failure> {
        let answer = format!("{} answers {}", self.endpoint, response.status());
        match response.status().as_u16() {
            200..400 => Ok(()),
            408 | 429 | 500.. => Err(Failure::Unreachable(format!("{answer}\nhelp: try again later"))),
            _ => Err(Failure::Refused(format!(
                "{answer}\nhelp: check the repository and the revision; a private or gated one needs HF_TOKEN"
            ))),
        }
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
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
