//! Which steps are recorded, and where they go.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;

use moeity_core::limits::MAX_RANKS;
use moeity_core::{Error, PassKind, Result};

const VARIABLE: &str = "MOEITY_PROFILE";

/// The steps to record. With [`Self::log`] or a directory, a thread of its own collects them.
///
/// It parses from the form of `MOEITY_PROFILE`: `1` to log every step, or some of
/// `first=100,steps=20,phase=decode,ranks=0-3+8,log,dir=PATH,gzip,nccl-names`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Window {
    pub(crate) first_step: u64,
    pub(crate) steps: Option<u64>,
    pub(crate) phase: Option<PassKind>,
    pub(crate) ranks: Option<Vec<usize>>,
    pub(crate) logs: bool,
    pub(crate) directory: Option<PathBuf>,
    pub(crate) gzip: bool,
    pub(crate) nccl_names: bool,
}

impl Window {
    /// Every step from the next on, on every rank, kept for [`collect`](crate::Profiler::collect).
    pub fn new() -> Self {
        Self::default()
    }

    /// Waits for this step. Steps count from 0 since the profiler was made, so all ranks agree.
    pub fn first_step(self, first_step: u64) -> Self {
        Self { first_step, ..self }
    }

    /// Ends after this many recorded steps.
    pub fn steps(self, steps: u64) -> Self {
        Self { steps: Some(steps), ..self }
    }

    /// Records only steps of this kind.
    pub fn phase(self, phase: PassKind) -> Self {
        Self { phase: Some(phase), ..self }
    }

    /// Records only on these ranks.
    pub fn ranks(self, ranks: impl IntoIterator<Item = usize>) -> Self {
        Self { ranks: Some(ranks.into_iter().collect()), ..self }
    }

    /// Prints each step's line to standard error.
    pub fn log(self) -> Self {
        Self { logs: true, ..self }
    }

    /// Writes `rank<N>_trace.json` there when the window ends. It needs the feature `traces`.
    pub fn directory(self, directory: impl Into<PathBuf>) -> Self {
        Self { directory: Some(directory.into()), ..self }
    }

    /// Writes `rank<N>_trace.json.gz` instead.
    pub fn gzip(self) -> Self {
        Self { gzip: true, ..self }
    }

    /// Starts the names of communication with `ncclKernel_`, by which other analysers know it.
    pub fn nccl_names(self) -> Self {
        Self { nccl_names: true, ..self }
    }

    /// The steps that it takes, in words.
    pub(crate) fn awaited(&self) -> String {
        let phase = self.phase.and_then(phase_name).map_or(String::new(), |it| format!("{it} "));
        format!("{phase}step from number {} on while the window was open", self.first_step)
    }

    pub(crate) fn from_environment() -> Result<Option<Self>> {
        let text = std::env::var_os(VARIABLE).unwrap_or_default();
        match text.to_str().ok_or_else(|| Error::invalid(VARIABLE, "is not UTF-8"))?.trim() {
            "" | "0" => Ok(None),
            // Whoever sets the variable cannot make the engine collect.
            text => parse(text, VARIABLE)
                .map(|window| Some(if window.directory.is_none() { window.log() } else { window })),
        }
    }
}

impl FromStr for Window {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text, "window")
    }
}

fn parse(text: &str, source: &'static str) -> Result<Window> {
    let mut settings = text.split(',').map(str::trim).filter(|setting| !setting.is_empty());
    settings.try_fold(Window::new(), |window, setting| {
        let wrong =
            |expected| Error::invalid(source, format!("has {setting:?}, expected {expected}"));
        let (key, value) = setting.split_once('=').unwrap_or((setting, ""));
        let number = || value.trim().parse().map_err(|_| wrong("a whole number"));
        Ok(match (key.trim(), value.trim()) {
            ("1" | "log", "") => window.log(),
            ("gzip", "") => window.gzip(),
            ("nccl-names", "") => window.nccl_names(),
            ("first", _) => window.first_step(number()?),
            ("steps", _) => window.steps(number()?),
            ("phase", "prefill") => window.phase(PassKind::Prefill),
            ("phase", "decode") => window.phase(PassKind::Decode),
            ("phase", _) => return Err(wrong("prefill or decode")),
            ("ranks", runs) => {
                let runs: Option<Vec<_>> = runs.split('+').map(run_of_ranks).collect();
                window
                    .ranks(runs.ok_or_else(|| wrong("ranks such as 0-3+8"))?.into_iter().flatten())
            }
            ("dir", path) if !path.is_empty() => window.directory(path),
            _ => {
                return Err(wrong("first=, steps=, phase=, ranks=, dir=, log, gzip or nccl-names"));
            }
        })
    })
}

pub(crate) fn phase_name(kind: PassKind) -> Option<&'static str> {
    match kind {
        PassKind::Prefill => Some("prefill"),
        PassKind::Decode => Some("decode"),
        _ => None,
    }
}

fn run_of_ranks(text: &str) -> Option<RangeInclusive<usize>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
    (first <= last && last < MAX_RANKS).then_some(first..=last)
}
