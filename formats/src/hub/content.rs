//! Whether a download is the file that the hub announced.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use ring::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256};

/// The hub's etag is a large file's SHA-256, and a small one's git blob hash. A mirror may give a
/// plain SHA-1, or a tag that says nothing of the content, which passes.
pub(super) fn matches(path: &Path, etag: &str) -> io::Result<bool> {
    let is = |algorithm, prefix: &str| {
        hash(algorithm, prefix, path).map(|found| found.eq_ignore_ascii_case(etag))
    };
    match etag.bytes().all(|it| it.is_ascii_hexdigit()).then_some(etag.len()) {
        Some(64) => is(&SHA256, ""),
        Some(40) => Ok(is(&SHA1, &format!("blob {}\0", path.metadata()?.len()))? || is(&SHA1, "")?),
        _ => Ok(true),
    }
}

fn hash(algorithm: &'static Algorithm, prefix: &str, path: &Path) -> io::Result<String> {
    let (mut context, mut file) =
        (Context::new(algorithm), BufReader::with_capacity(1 << 18, File::open(path)?));
    context.update(prefix.as_bytes());
    while let chunk @ [_, ..] = file.fill_buf()? {
        context.update(chunk);
        let bytes = chunk.len();
        file.consume(bytes);
    }
    Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_etag_is_held_to_the_hash_of_its_length() {
        let file = tempfile::NamedTempFile::new().unwrap();
        // From sha256sum, git hash-object and sha1sum.
        for etag in [
            "5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03",
            "ce013625030ba8dba906f756967f9e9ca394464a",
            "f572d396fae9206628714fb2ce00f72e94f2258f",
        ] {
            for (content, is_right) in [("hello\n", true), ("jello\n", false)] {
                std::fs::write(&file, content).unwrap();
                assert_eq!(matches(file.path(), etag).unwrap(), is_right, "{etag}");
            }
        }
        assert!(matches(file.path(), "5d41-402a").unwrap());
    }
}
