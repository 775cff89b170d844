//! Times an engine's steps, and says which rank is late, why, and what fixing it would save.
//!
//! A [`Profiler`] puts marks on a stream, and the device writes its clock at each. Nothing waits
//! until [`Profiler::collect`], or ever if a [`Window`] has its own thread write the files. With the
//! feature `traces`, `TraceFile` writes a [`Trace`] for other tools, and `Analysis` makes a report.
//! `docs/profiling.md` is the manual.
#![warn(missing_debug_implementations)]

#[cfg(doctest)]
#[doc = include_str!("../../docs/profiling.md")]
struct Manual;

mod align;
mod annotate;
mod capability;
mod clock;
mod collector;
mod control;
#[cfg(feature = "traces")]
mod files;
mod options;
mod payload;
mod profiler;
#[cfg(feature = "traces")]
mod report;
mod scope;
mod tags;
mod trace;
mod window;

pub use align::align;
pub use capability::Capability;
pub use control::Control;
#[cfg(feature = "traces")]
pub use files::{FileError, TraceFile};
pub use options::Options;
pub use profiler::Profiler;
#[cfg(feature = "traces")]
pub use report::{Analysis, Cause, Finding, HotExpert, Report, Saving};
pub use scope::{Activity, Scope};
pub use trace::{Span, SpanStatistics, StepTrace, Trace};
pub use window::Window;

/// Locks, whatever became of an earlier holder: no panic leaves our state half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
