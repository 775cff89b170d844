//! A model's name on the hub.

use std::path::Path;

use percent_encoding::percent_decode_str;

#[derive(Clone, Debug)]
pub(crate) struct ModelId {
    /// `owner/model`.
    pub name: String,
    /// A branch, a tag or a commit.
    pub revision: String,
}

impl ModelId {
    /// `owner/model` or `owner/model@revision`, unless `owner` is a directory here, in which case
    /// it is more likely a mistyped path. With `hf://` before it, it is always an id.
    pub fn parse(text: &Path) -> Option<Self> {
        let text = text.to_str()?;
        let explicit = text.strip_prefix("hf://");
        let id = explicit.unwrap_or(text);
        let (name, revision) = id.split_once('@').unwrap_or((id, "main"));
        let revision = percent_decode_str(revision).decode_utf8().ok()?;
        let is_word = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        // As in git, and so that it stays below the cache's `refs`.
        let is_ref = |part: &str| !part.is_empty() && !part.starts_with('.');
        let (owner, model) = name.split_once('/')?;
        let is_local = explicit.is_none() && Path::new(owner).is_dir();
        (is_word(owner) && is_word(model) && revision.split(['/', '\\']).all(is_ref) && !is_local)
            .then(|| Self { name: name.to_owned(), revision: revision.into_owned() })
    }

    /// Whether the revision is a commit, whose files never change.
    pub fn is_pinned(&self) -> bool {
        self.revision.len() == 40 && self.revision.bytes().all(|it| it.is_ascii_hexdigit())
    }
}
