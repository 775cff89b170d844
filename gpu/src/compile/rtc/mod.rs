//! Choosing and running the run-time compiler.
//!
//! Loading one takes longer than all the rest of a warm start. So a compiler is known by its files'
//! sizes and times, what it says of itself is cached like an image, and it is loaded at the first
//! miss. (`hiprtcVersion` could not tell releases apart anyway: it answers 9.0 in all of ROCm 6.)

pub(crate) mod hiprtc;
pub(crate) mod nvrtc;
mod program;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use moeity_core::Result;

use super::cache::Cache;
use super::flags::flags;
use crate::{Target, Vendor};

/// A loaded NVRTC or hiprtc.
trait Rtc: Send + Sync {
    fn describe(&self) -> Result<Description, String>;
    /// `flags` must select a target of the description.
    fn compile(
        &self,
        name: &str,
        source: &str,
        flags: &[String],
        form: Form,
    ) -> Result<Vec<u8>, String>;
}

/// How far a source is compiled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    /// To what a driver loads.
    Image,
    /// To PTX, or LLVM's bitcode.
    Intermediate,
}

/// What a compiler says of itself.
struct Description {
    name: String,
    /// The lowest major version of the driver that loads its images.
    driver_major: u32,
    /// As the compiler spells them; some are too old to be a [`Target`].
    targets: Vec<String>,
}

impl Description {
    fn encode(&self) -> Vec<u8> {
        format!("{}\n{}\n{}", self.name, self.driver_major, self.targets.join("\n")).into_bytes()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let mut lines = str::from_utf8(bytes).ok()?.lines();
        let (name, driver_major) = (lines.next()?.into(), lines.next()?.parse().ok()?);
        Some(Self { name, driver_major, targets: lines.map(String::from).collect() })
    }

    /// The target to build for `card`, or the rest of a sentence that says why there is none.
    fn target_for(&self, card: Target, driver_major: u32) -> Result<Target, String> {
        if self.driver_major > driver_major {
            return Err(format!("is newer than the driver, which supports CUDA {driver_major}"));
        }
        let known = self.targets.iter().filter_map(|name| name.parse::<Target>().ok());
        // NVRTC lists no suffix, but takes one. AMD's features are the card's settings, and an
        // image without them runs with any.
        if card.vendor() == Vendor::Nvidia && known.clone().any(|target| target == card.plain()) {
            return Ok(card);
        }
        card.best_of(known.clone()).ok_or_else(|| {
            let has_dropped = known.min().is_some_and(|oldest| card < oldest);
            format!("is too {} for {card}", if has_dropped { "new" } else { "old" })
        })
    }
}

/// A compiler's files, which may not be loaded yet.
struct Installation {
    vendor: Vendor,
    library: PathBuf,
    /// Changes whenever the compiler's output might.
    identity: String,
    loaded: OnceLock<Result<Box<dyn Rtc>, String>>,
}

impl Installation {
    fn new(vendor: Vendor, library: PathBuf) -> Result<Self, String> {
        let mut identity = stamp(&library)?;
        if vendor == Vendor::Amd {
            identity += &stamp(&hiprtc::comgr_of(&library)?)?;
            identity += &format!("{:?}", hiprtc::OPTION_VARIABLES.map(std::env::var_os));
        }
        Ok(Self { vendor, library, identity, loaded: OnceLock::new() })
    }

    fn rtc(&self) -> Result<&dyn Rtc, String> {
        let load = || -> Result<Box<dyn Rtc>, String> {
            Ok(match self.vendor {
                Vendor::Nvidia => Box::new(nvrtc::Nvrtc::load(&self.library)?),
                Vendor::Amd => Box::new(hiprtc::Hiprtc::load(&self.library)?),
            })
        };
        self.loaded.get_or_init(load).as_deref().map_err(String::clone)
    }

    fn describe(&self, cache: &Cache) -> Result<Description, String> {
        let ask = || Ok::<_, String>(self.rtc()?.describe()?.encode());
        let bytes = cache.get_or_make(&["description", &self.identity], ask)?;
        Description::decode(&bytes).ok_or_else(|| "the cache has an entry of another format".into())
    }
}

fn stamp(file: &Path) -> Result<String, String> {
    let stamp = || {
        let (real, metadata) = (file.canonicalize()?, file.metadata()?);
        Ok(format!("{real:?} {} {:?}\n", metadata.len(), metadata.modified()?))
    };
    stamp().map_err(|error: std::io::Error| format!("{}: {error}", file.display()))
}

/// The compiler for one card, behind the disk cache.
pub(crate) struct Compiler {
    installation: Installation,
    cache: Cache,
    pub(crate) name: String,
    /// The card's own target, or an earlier one that it runs.
    pub(crate) target: Target,
}

impl Compiler {
    /// The error says what is wrong with each compiler that was found.
    pub(crate) fn find(card: Target, driver_major: u32) -> Result<Self, String> {
        let vendor = card.vendor();
        let wanted = if vendor == Vendor::Nvidia { nvrtc::NVRTC } else { hiprtc::HIPRTC };
        // Two copies of hiprtc's LLVM cannot share a process.
        let tries = if vendor == Vendor::Nvidia { usize::MAX } else { 1 };
        let mut refusals = Vec::new();
        for library in wanted.files().take(tries) {
            match Self::new(Installation::new(vendor, library), card, driver_major) {
                Ok(compiler) => return Ok(compiler),
                Err(reason) => refusals.push(reason),
            }
        }
        Err(match refusals.is_empty() {
            true => wanted.not_found(),
            false => format!("{}; {} can name another", refusals.join("; "), wanted.variable),
        })
    }

    fn new(
        installation: Result<Installation, String>,
        card: Target,
        driver_major: u32,
    ) -> Result<Self, String> {
        let (installation, cache) = (installation?, Cache::from_environment());
        let description = installation.describe(&cache)?;
        let name = format!("{} at {}", description.name, installation.library.display());
        let target = description.target_for(card, driver_major);
        let target = target.map_err(|reason| format!("{name} {reason}"))?;
        Ok(Self { installation, cache, name, target })
    }

    pub(crate) fn compile(&self, name: &str, source: &str, form: Form) -> Result<Vec<u8>, String> {
        let flags = flags(self.target);
        let kind = if form == Form::Image { "image" } else { "intermediate" };
        let key = [kind, &self.installation.identity, &flags.join(" "), source];
        self.cache
            .get_or_make(&key, || self.installation.rtc()?.compile(name, source, &flags, form))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_compiler_is_matched_to_the_card_and_the_driver() {
        let targets = ["sm_50", "sm_75", "sm_80", "sm_90"].map(String::from).to_vec();
        let encoded = Description { name: "NVRTC 12.0".into(), driver_major: 12, targets }.encode();
        let description = Description::decode(&encoded).unwrap();
        for (card, driver_major, expected) in [
            ("sm_90", 12, "sm_90"),
            ("sm_90", 13, "sm_90"),
            ("sm_90a", 12, "sm_90a"),
            ("sm_89", 12, "sm_80"),
            ("sm_90", 11, "is newer than the driver, which supports CUDA 11"),
            ("sm_120", 13, "is too old for sm_120"),
            ("sm_70", 12, "is too new for sm_70"),
        ] {
            let answer = description.target_for(card.parse().unwrap(), driver_major);
            assert_eq!(answer.map_or_else(|reason| reason, |target| target.to_string()), expected);
        }
    }

    #[test]
    fn a_replaced_library_is_another_compiler() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let identity = || Installation::new(Vendor::Nvidia, file.path().into()).unwrap().identity;
        let first = identity();
        assert_eq!(first, identity());
        file.as_file().set_modified(std::time::UNIX_EPOCH).unwrap();
        assert_ne!(first, identity());
    }
}
