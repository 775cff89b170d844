//! The hub's HTTP interface.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use indicatif::{DecimalBytes, ProgressBar, ProgressStyle};
use ureq::http::Response;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::settings::Settings;
use super::url;

type Request = RequestBuilder<WithoutBody>;

const MAX_REDIRECTS: usize = 20;
/// Tries in a row that bring no new byte, over a connection that fails.
const MAX_TRIES: u32 = 3;
/// The same, if the hub answers that it is busy.
const MAX_BUSY_TRIES: u32 = 6;
/// Twice the window of the hub's rate limit.
const MAX_PAUSE: Duration = Duration::from_secs(600);

#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    /// The hub has no such file or model, or none for this user.
    #[error("HTTP status {0}")]
    Refused(u16),
    #[error("the hub has no such revision")]
    NoRevision,
    /// With the seconds after which to ask again, if the hub says.
    #[error("HTTP status {0}")]
    Busy(u16, Option<u64>),
    #[error("{0}")]
    Network(String),
    #[error("its content does not have the hash that the hub announced")]
    Corrupt,
    #[error("{0}")]
    Disk(#[from] io::Error),
}

impl From<ureq::Error> for Fault {
    fn from(error: ureq::Error) -> Self {
        match error {
            ureq::Error::Io(cause) => Self::Network(cause.to_string()),
            _ => Self::Network(error.to_string()),
        }
    }
}

/// What the hub says of a file.
pub(super) struct Metadata {
    pub commit: String,
    pub etag: String,
    pub size: u64,
    url: String,
}

pub(super) struct Client {
    agent: Agent,
    pub settings: Settings,
}

impl Client {
    pub fn new(settings: Settings) -> Self {
        let roots = rustls_native_certs::load_native_certs().certs;
        let roots = roots.iter().map(|der| Certificate::from_der(der).to_owned());
        #[allow(deprecated, reason = "the other provider, aws-lc, takes minutes to build")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::Specific(Arc::new(roots.collect())))
            .unversioned_rustls_crypto_provider(Arc::new(provider));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("moeity/", env!("CARGO_PKG_VERSION")))
            // Followed here, since each step decides anew who may see the token.
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_connect(Some(settings.download_timeout))
            .timeout_per_read(Some(settings.download_timeout));
        Self { agent: config.build().into(), settings }
    }

    /// Repeats `request` for as long as that may help.
    pub fn patiently<T>(&self, request: impl Fn() -> Result<T, Fault>) -> Result<T, Fault> {
        let mut tries = 0;
        loop {
            tries += 1;
            match request() {
                Err(fault) => self.pause(fault, tries)?,
                done => return done,
            }
        }
    }

    /// Waits before the next try, or gives `fault` back if there is to be none.
    fn pause(&self, fault: Fault, tries: u32) -> Result<(), Fault> {
        let pause = match fault {
            Fault::Network(_) if tries < MAX_TRIES => Duration::from_millis(250) * tries,
            Fault::Busy(_, seconds) if tries < MAX_BUSY_TRIES => {
                let backoff = 1 << (tries - 1).min(3);
                let pause = Duration::from_secs(seconds.unwrap_or(backoff)).min(MAX_PAUSE);
                if self.settings.shows_progress {
                    let _ = writeln!(io::stderr(), "the hub is busy ({fault}); waiting {pause:?}");
                }
                pause
            }
            _ => return Err(fault),
        };
        thread::sleep(pause);
        Ok(())
    }

    pub fn metadata(&self, model: &str, revision: &str, file: &str) -> Result<Metadata, Fault> {
        let endpoint = &self.settings.endpoint;
        let mut url = url::of_file(endpoint, model, revision, file);
        for _ in 0..MAX_REDIRECTS {
            let request = self.prepared(self.agent.head(&url), &url).config();
            let timeout = Some(self.settings.metadata_timeout);
            let response = accepted(request.timeout_global(timeout).build().call()?)?;
            let is_redirect = response.status().is_redirection();
            // A renamed model redirects within the hub. The answer that gives the linked file's
            // size, or that leaves the hub, has the facts.
            let goes_on = is_redirect && header(&response, "x-linked-size").is_none();
            let next = header(&response, "location").map(|location| url::resolve(&url, location));
            match next.filter(|next| goes_on && url::is_hub(endpoint, next)) {
                Some(next) => url = next,
                None => {
                    let length = header(&response, "content-length").filter(|_| !is_redirect);
                    let size = header(&response, "x-linked-size").or(length);
                    let size = size.and_then(|size| size.parse().ok());
                    return Ok(Metadata {
                        commit: identifier(&response, &["x-repo-commit"])?,
                        etag: identifier(&response, &["x-linked-etag", "etag"])?,
                        size: size.ok_or_else(|| lacks("content-length"))?,
                        url,
                    });
                }
            }
        }
        Err(ureq::Error::TooManyRedirects.into())
    }

    /// Completes `part`, which is open for appending and may hold the start of the file.
    pub fn download(&self, name: &str, metadata: &Metadata, part: &File) -> Result<(), Fault> {
        let progress = self.progress(name, metadata.size);
        let length = || part.metadata().map(|found| found.len()).map_err(Fault::Disk);
        if length()? > metadata.size {
            part.set_len(0)?;
        }
        let (mut furthest, mut tries) = (length()?, 0);
        while length()? != metadata.size {
            let fault = match self.append(metadata, part, length()?, &progress) {
                Ok(()) if length()? == metadata.size => break,
                Ok(()) => Fault::Network(format!("got {} of {} bytes", length()?, metadata.size)),
                Err(fault) => fault,
            };
            if length()? > metadata.size {
                part.set_len(0)?;
            }
            tries = if length()? > furthest { 1 } else { tries + 1 };
            furthest = furthest.max(length()?);
            self.pause(fault, tries)?;
        }
        progress.finish();
        part.sync_all().map_err(Fault::Disk)
    }

    fn append(
        &self,
        metadata: &Metadata,
        mut part: &File,
        mut start: u64,
        progress: &ProgressBar,
    ) -> Result<(), Fault> {
        let response = self.get(metadata.url.clone(), start)?;
        // A server may ignore the range and send everything.
        if response.status() != 206 {
            part.set_len(0)?;
            start = 0;
        }
        progress.set_position(start);
        progress.reset_eta();
        // One byte more shows a file that is longer than announced.
        let wanted = (metadata.size - start).saturating_add(1);
        let mut body = progress.wrap_read(response.into_body().into_reader().take(wanted));
        let mut chunk = vec![0; 1 << 18];
        loop {
            match body.read(&mut chunk).map_err(|cause| Fault::Network(cause.to_string()))? {
                0 => return Ok(()),
                bytes => part.write_all(&chunk[..bytes])?,
            }
        }
    }

    fn get(&self, mut url: String, start: u64) -> Result<Response<Body>, Fault> {
        for _ in 0..MAX_REDIRECTS {
            let mut request = self.prepared(self.agent.get(&url), &url);
            if start > 0 {
                request = request.header("range", format!("bytes={start}-"));
            }
            let response = accepted(request.call()?)?;
            if !response.status().is_redirection() {
                return Ok(response);
            }
            let location = header(&response, "location").ok_or_else(|| lacks("location"))?;
            url = url::resolve(&url, location);
        }
        Err(ureq::Error::TooManyRedirects.into())
    }

    fn prepared(&self, request: Request, url: &str) -> Request {
        let request = request.header("accept-encoding", "identity");
        match &self.settings.token {
            // Large files redirect to a CDN, which must not see the token.
            Some(token) if url::is_hub(&self.settings.endpoint, url) => {
                request.header("authorization", format!("Bearer {token}"))
            }
            _ => request,
        }
    }

    /// A bar on a terminal, and one line in a log.
    fn progress(&self, name: &str, size: u64) -> ProgressBar {
        if !self.settings.shows_progress {
            return ProgressBar::hidden();
        }
        if !io::stderr().is_terminal() {
            let _ = writeln!(io::stderr(), "downloading {name} ({})", DecimalBytes(size));
        }
        let template = "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes}, {eta} left";
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        ProgressBar::new(size).with_style(style).with_message(name.to_owned())
    }
}

fn accepted(response: Response<Body>) -> Result<Response<Body>, Fault> {
    Err(match response.status().as_u16() {
        ..=399 => return Ok(response),
        _ if header(&response, "x-error-code") == Some("RevisionNotFound") => Fault::NoRevision,
        status @ (401 | 403 | 404) => Fault::Refused(status),
        status @ (408 | 429 | 500 | 502..=504) => Fault::Busy(status, seconds_to_wait(&response)),
        status => Fault::Network(format!("HTTP status {status}")),
    })
}

/// From `RateLimit: "api";r=0;t=55`, which has the requests and the seconds that remain, or else
/// from `Retry-After`.
fn seconds_to_wait(response: &Response<Body>) -> Option<u64> {
    let fields = || header(response, "ratelimit").unwrap_or_default().split(';').map(str::trim);
    let reset = fields().find_map(|field| field.strip_prefix("t="));
    let reset = reset.filter(|_| fields().any(|field| field == "r=0"));
    reset.or(header(response, "retry-after"))?.parse().ok()
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The first of `names` that is present. It becomes a file name, so it must be a plain one.
fn identifier(response: &Response<Body>, names: &[&str]) -> Result<String, Fault> {
    let value = names.iter().find_map(|name| header(response, name)).unwrap_or_default();
    let value = value.trim_start_matches("W/").trim_matches('"');
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
    if value.is_empty() || !value.bytes().all(is_plain) {
        return Err(lacks(&names.join(" or ")));
    }
    Ok(value.to_owned())
}

fn lacks(header: &str) -> Fault {
    Fault::Network(format!("the answer has no usable {header} header"))
}
