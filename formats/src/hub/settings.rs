//! The environment variables of huggingface_hub, with its defaults.

use std::env;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

pub(super) struct Settings {
    pub endpoint: String,
    /// `None` if there is neither a setting nor a home directory.
    pub cache: Option<PathBuf>,
    pub token: Option<String>,
    /// The variable that forbids the network, if one does.
    pub offline: Option<&'static str>,
    pub shows_progress: bool,
    pub metadata_timeout: Duration,
    pub download_timeout: Duration,
}

impl Settings {
    pub fn from_env() -> Self {
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let in_home = |name| home.as_ref().map(|home| home.join(name));
        let token = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).or_else(|| {
            fs::read_to_string(path("HF_TOKEN_PATH").or_else(|| in_home("token"))?).ok()
        });
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: path("HF_HUB_CACHE")
                .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
                .or_else(|| in_home("hub")),
            token: token
                .map(|token| token.trim_start_matches('\u{feff}').trim().to_owned())
                .filter(|token| !token.is_empty() && !flag("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            offline: ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
                .into_iter()
                .find(|name| text(name).is_some())
                .filter(|name| flag(name)),
            shows_progress: !flag("HF_HUB_DISABLE_PROGRESS_BARS"),
            metadata_timeout: timeout("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
        }
    }
}

fn text(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => Some(home.join(rest)),
        _ => Some(path),
    }
}

fn flag(name: &str) -> bool {
    text(name).is_some_and(|value| matches!(&*value.to_uppercase(), "1" | "ON" | "YES" | "TRUE"))
}

fn timeout(name: &str) -> Duration {
    let seconds = text(name).and_then(|value| value.parse().ok()).unwrap_or(10_u64);
    Duration::from_secs(seconds.clamp(1, 24 * 3600))
}
