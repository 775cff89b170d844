use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use moeity_core::{Error, Result};

/// Who makes a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Vendor {
    /// Targets `sm_*`, run through CUDA.
    Nvidia,
    /// Targets `gfx*`, run through ROCm.
    Amd,
}

impl Vendor {
    /// The name of the vendor's backend, and of its Cargo feature.
    pub fn backend(self) -> &'static str {
        match self {
            Self::Nvidia => "cuda",
            Self::Amd => "rocm",
        }
    }

    /// An [`Error::Unavailable`] of the vendor's backend.
    pub fn unavailable(self, reason: impl Into<String>) -> Error {
        Error::Unavailable { backend: self.backend(), reason: reason.into() }
    }

    /// Refuses a device that is not among the `count` visible ones.
    pub fn check_ordinal(self, ordinal: usize, count: usize) -> Result<()> {
        let reason = || format!("there is no device {ordinal}; the number visible is {count}");
        if ordinal < count { Ok(()) } else { Err(self.unavailable(reason())) }
    }
}

/// An instruction set, such as `sm_90`, `sm_90a` or `gfx942:xnack-`. There is no list: the compiler
/// decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    vendor: Vendor,
    major: u32,
    /// NVIDIA's last decimal digit, or AMD's last two hexadecimal ones.
    minor: u32,
    /// NVIDIA's `a`, for this version alone, or `f`, for its family.
    suffix: Option<char>,
    /// The setting of each of [`FEATURES`]. An image without one runs with either.
    features: [Option<bool>; 2],
}

/// AMD's, in the order in which a name lists them.
const FEATURES: [&str; 2] = ["sramecc", "xnack"];

impl Target {
    /// Parses names that commas, semicolons or spaces separate. The result is sorted, and distinct.
    pub fn list(names: &str) -> Result<Vec<Self>> {
        let names = names.split([',', ';']).flat_map(str::split_whitespace);
        Ok(names.map(str::parse).collect::<Result<BTreeSet<_>>>()?.into_iter().collect())
    }

    /// The card's maker.
    pub fn vendor(self) -> Vendor {
        self.vendor
    }

    /// The major and the minor version: `(9, 0)` for `sm_90`, and `(9, 0x42)` for `gfx942`.
    pub fn version(self) -> (u32, u32) {
        (self.major, self.minor)
    }

    /// The same without a suffix or features.
    pub fn plain(self) -> Self {
        Self { suffix: None, features: [None; 2], ..self }
    }

    /// Threads in a wave.
    pub fn lanes(self) -> u32 {
        if self.vendor == Vendor::Amd && self.major == 9 { 64 } else { 32 }
    }

    /// Whether `card` runs an image built for this target. A cubin also runs on later minor
    /// versions, except with the suffix `a` or on Tegra. A code object runs on its own processor
    /// only, and with the features that it names.
    pub fn runs_on(self, card: Self) -> bool {
        let is_desktop = |target: Self| {
            let is_tegra = matches!(target.version(), (7, 2) | (8, 7 | 8) | (10, 1));
            target.vendor == Vendor::Nvidia && !is_tegra
        };
        let is_earlier = self.major == card.major && self.minor < card.minor;
        let carries_over =
            is_earlier && self.suffix != Some('a') && is_desktop(self) && is_desktop(card);
        let mut features = self.features.into_iter().zip(card.features);
        (self.plain() == card.plain() || carries_over)
            && features.all(|(ours, its)| ours.is_none() || ours == its)
    }

    /// The nearest of `targets` whose images this card runs.
    pub fn best_of(self, targets: impl IntoIterator<Item = Self>) -> Option<Self> {
        targets.into_iter().filter(|target| target.runs_on(self)).max()
    }

    fn split(name: &str) -> Option<Self> {
        let (mut suffix, mut features) = (None, [None; 2]);
        let (vendor, digits, minor_digits, radix) = if let Some(rest) = name.strip_prefix("sm_") {
            let digits = rest.strip_suffix(['a', 'f']).unwrap_or(rest);
            suffix = rest[digits.len()..].chars().next();
            (Vendor::Nvidia, digits, 1, 10)
        } else {
            let mut parts = name.strip_prefix("gfx")?.split(':');
            let digits = parts.next()?;
            for part in parts {
                let feature = part.strip_suffix(['+', '-'])?;
                let place = FEATURES.iter().position(|&known| known == feature)?;
                features[place] = Some(part.ends_with('+'));
            }
            (Vendor::Amd, digits, 2, 16)
        };
        if !digits.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            return None;
        }
        let (major, minor) = digits.split_at(digits.len().checked_sub(minor_digits)?);
        let minor = u32::from_str_radix(minor, radix).ok()?;
        Some(Self { vendor, major: major.parse().ok()?, minor, suffix, features })
    }
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let refuse = |reason| Err(Error::invalid("target", format!("{name:?} {reason}")));
        match Self::split(name) {
            None => refuse("is not a name like sm_90 or gfx942"),
            Some(Self { vendor: Vendor::Nvidia, major: ..7, .. }) => {
                refuse("is too old: the kernels need sm_70 or later")
            }
            Some(Self { vendor: Vendor::Amd, major: ..9, .. }) => {
                refuse("is too old: the kernels need gfx900 or later")
            }
            Some(target) => Ok(target),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { vendor, major, minor, suffix, features } = self;
        let mut name = match vendor {
            Vendor::Nvidia => format!("sm_{major}{minor}"),
            Vendor::Amd => format!("gfx{major}{minor:02x}"),
        };
        name.extend(suffix);
        for (feature, is_on) in FEATURES.iter().zip(features) {
            name.extend(is_on.map(|is_on| format!(":{feature}{}", if is_on { '+' } else { '-' })));
        }
        f.pad(&name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn target(name: &str) -> Target {
        name.parse().unwrap()
    }

    #[test]
    fn names_and_lanes() {
        for (name, plain, lanes) in [
            ("sm_70", "sm_70", 32),
            ("sm_90a", "sm_90", 32),
            ("sm_100f", "sm_100", 32),
            ("sm_121", "sm_121", 32),
            ("gfx906", "gfx906", 64),
            ("gfx90a", "gfx90a", 64),
            ("gfx942:sramecc+:xnack-", "gfx942", 64),
            ("gfx1030", "gfx1030", 32),
            ("gfx1151", "gfx1151", 32),
            ("gfx1201", "gfx1201", 32),
        ] {
            assert_eq!((target(name).to_string().as_str(), target(name).lanes()), (name, lanes));
            assert_eq!(target(name).plain().to_string(), plain);
        }
    }

    #[test]
    fn lists_take_any_separator() {
        let list = Target::list(" gfx942:xnack-;sm_90, sm_80\r\nsm_90a,sm_90");
        assert_eq!(list.unwrap(), ["sm_80", "sm_90", "sm_90a", "gfx942:xnack-"].map(target));
        assert_eq!(Target::list(" , ").unwrap(), []);
        assert!(Target::list("sm_90,h100").unwrap_err().to_string().contains("h100"));
    }

    #[test]
    fn bad_names_say_why() {
        let error = |name: &str| name.parse::<Target>().unwrap_err().to_string();
        for name in
            ["", "sm_", "sm_9", "sm_+90", "sm_9é", "gfx", "gfx9-4-generic", "gfx942:xnack", "h100"]
        {
            assert!(error(name).contains("like sm_90"), "{name}");
        }
        for name in ["sm_61", "gfx803"] {
            assert!(error(name).contains("too old"), "{name}");
        }
    }

    #[test]
    fn a_card_takes_the_nearest_image_that_it_runs() {
        let built = ["sm_80", "sm_86", "sm_100", "sm_120", "gfx90a", "gfx1100"].map(target);
        for (card, best) in [
            ("sm_80", Some("sm_80")),
            ("sm_89", Some("sm_86")),
            ("sm_103", Some("sm_100")),
            ("sm_121", Some("sm_120")),
            ("gfx90a", Some("gfx90a")),
            ("sm_75", None),
            ("sm_87", None),
            ("sm_90", None),
            ("sm_110", None),
            ("gfx942", None),
            ("gfx1101", None),
        ] {
            assert_eq!(target(card).best_of(built), best.map(target), "{card}");
        }
        assert!(!target("sm_86").runs_on(target("sm_80")));
        assert!(!target("sm_87").runs_on(target("sm_89")));
    }

    #[test]
    fn a_suffix_narrows_where_an_image_runs() {
        for (image, card, runs) in [
            ("sm_90a", "sm_90", true),
            ("sm_100a", "sm_103", false),
            ("sm_100f", "sm_103", true),
            ("sm_100f", "sm_120", false),
            ("gfx942", "gfx942:sramecc+:xnack-", true),
            ("gfx942:xnack-", "gfx942:sramecc+:xnack-", true),
            ("gfx942:xnack+", "gfx942:sramecc+:xnack-", false),
        ] {
            assert_eq!(target(image).runs_on(target(card)), runs, "{image} on {card}");
        }
        let both = ["sm_90a", "sm_90"].map(target);
        assert_eq!(target("sm_90").best_of(both), Some(target("sm_90a")));
    }
}
