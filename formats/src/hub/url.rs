//! The hub's addresses.

use oxiri::IriRef;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::Uri;

/// A mirror may send its users on to these.
const HUBS: [&str; 2] = ["https://huggingface.co", "https://hf.co"];
const IN_NAME: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const IN_PATH: &AsciiSet = &IN_NAME.remove(b'/');

pub(super) fn of_file(endpoint: &str, model: &str, revision: &str, file: &str) -> String {
    let (revision, file) =
        (utf8_percent_encode(revision, IN_NAME), utf8_percent_encode(file, IN_PATH));
    format!("{endpoint}/{model}/resolve/{revision}/{file}")
}

/// Where a redirect from `base` to `location` leads.
pub(super) fn resolve(base: &str, location: &str) -> String {
    IriRef::parse_unchecked(base).resolve_unchecked(&IriRef::parse_unchecked(location)).into_inner()
}

/// Whether `url` is the hub's own, and not its CDN's.
pub(super) fn is_hub(endpoint: &str, url: &str) -> bool {
    let theirs = origin(url);
    theirs.is_some() && HUBS.into_iter().chain([endpoint]).any(|hub| origin(hub) == theirs)
}

/// Whether it is encrypted, its host and its port.
fn origin(url: &str) -> Option<(bool, String, u16)> {
    let url: Uri = url.parse().ok()?;
    let is_https = url.scheme_str()?.eq_ignore_ascii_case("https");
    let port = url.port_u16().unwrap_or(if is_https { 443 } else { 80 });
    Some((is_https, url.host()?.to_lowercase(), port))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_hubs_own_origins_are_the_hub() {
        for (location, expected) in [
            ("../d", true),
            ("https://MIRROR.example:443/d", true),
            ("https://huggingface.co/d", true),
            ("//cdn.example/d", false),
            ("http://mirror.example/d", false),
            ("https://mirror.example:8443/d", false),
            ("https://mirror.example@cdn.example/d", false),
            ("https://cdn-lfs.hf.co/d", false),
        ] {
            let url = resolve("https://mirror.example/a/b/c", location);
            assert_eq!(is_hub("https://mirror.example", &url), expected, "{url}");
        }
    }
}
