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

use super::Settings;

type Request = RequestBuilder<WithoutBody>;

const MAX_REDIRECTS: usize = 10;
/// Tries in a row that bring no new byte.
const MAX_TRIES: u32 = 3;

#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    /// The hub has no such file or model, or none for this user.
    #[error("HTTP status {0}")]
    Refused(u16),
    #[error("{0}")]
    Network(String),
    #[error("{0}")]
    Disk(io::Error),
}

impl From<ureq::Error> for Fault {
    fn from(error: ureq::Error) -> Self {
        match error {
            ureq::Error::StatusCode(status @ (401 | 403 | 404)) => Self::Refused(status),
            ureq::Error::Io(cause) => Self::Network(cause.to_string()),
            _ => Self::Network(error.to_string()),
        }
    }
}

/// What the hub says of a file on the main branch.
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
            .timeout_connect(Some(settings.download_timeout))
            .timeout_per_read(Some(settings.download_timeout));
        Self { agent: config.build().into(), settings }
    }

    pub fn metadata(&self, id: &str, file: &str) -> Result<Metadata, Fault> {
        let mut url = format!("{}/{id}/resolve/main/{file}", self.settings.endpoint);
        for _ in 0..MAX_REDIRECTS {
            let request = self.prepared(self.agent.head(&url), &url).config();
            let timeout = Some(self.settings.metadata_timeout);
            let response = request.timeout_global(timeout).build().call()?;
            let is_redirect = response.status().is_redirection();
            // A renamed model redirects within the hub. The answer that leaves it has the facts.
            match header(&response, "location").filter(|to| is_redirect && to.starts_with('/')) {
                Some(location) => url = resolve(&url, location),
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
            part.set_len(0).map_err(Fault::Disk)?;
        }
        let (mut furthest, mut tries) = (length()?, 0);
        while length()? != metadata.size {
            let reason = match self.append(metadata, part, length()?, &progress) {
                Ok(()) if length()? == metadata.size => break,
                Ok(()) => format!("got {} of {} bytes", length()?, metadata.size),
                Err(Fault::Network(reason)) => reason,
                Err(fault) => return Err(fault),
            };
            if length()? > metadata.size {
                part.set_len(0).map_err(Fault::Disk)?;
            }
            tries = if length()? > furthest { 1 } else { tries + 1 };
            furthest = furthest.max(length()?);
            if tries == MAX_TRIES {
                return Err(Fault::Network(reason));
            }
            thread::sleep(Duration::from_millis(250) * tries);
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
            part.set_len(0).map_err(Fault::Disk)?;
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
                bytes => part.write_all(&chunk[..bytes]).map_err(Fault::Disk)?,
            }
        }
    }

    fn get(&self, mut url: String, start: u64) -> Result<Response<Body>, Fault> {
        for _ in 0..MAX_REDIRECTS {
            let mut request = self.prepared(self.agent.get(&url), &url);
            if start > 0 {
                request = request.header("range", format!("bytes={start}-"));
            }
            let response = request.call()?;
            if !response.status().is_redirection() {
                return Ok(response);
            }
            url = resolve(&url, header(&response, "location").ok_or_else(|| lacks("location"))?);
        }
        Err(ureq::Error::TooManyRedirects.into())
    }

    fn prepared(&self, request: Request, url: &str) -> Request {
        let request = request.header("accept-encoding", "identity");
        match &self.settings.token {
            // Large files redirect to a CDN, which must not see the token.
            Some(token) if origin(url) == origin(&self.settings.endpoint) => {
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

/// The scheme, host and port.
fn origin(url: &str) -> &str {
    url.match_indices('/').nth(2).map_or(url, |(path, _)| &url[..path])
}

fn resolve(base: &str, location: &str) -> String {
    match location.starts_with('/') {
        true => format!("{}{location}", origin(base)),
        false => location.to_owned(),
    }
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
