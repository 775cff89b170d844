//! The files of RPD and rocprofv3, in which each GPU is a rank.

use std::path::Path;

use super::label::Label;
use super::timeline::{Kernel, Timeline};
use crate::FileError;
use crate::files::rocprof::{self, Dispatch};
use crate::report::roster::{Entry, Owner};
use crate::report::rules::Rules;

/// rocprofv3's JSON.
pub(in crate::report) fn of_rocprof(
    path: &Path,
    processes: &[rocprof::Process],
    rules: &Rules,
) -> Result<Vec<Entry>, FileError> {
    let mut timeline = Timeline::new(rules);
    let mut sink = |dispatch: Dispatch<'_>| timeline.add_kernel(kernel(dispatch));
    let read = processes.iter().try_for_each(|process| process.for_each(&mut sink));
    read.map_err(|why| FileError::damaged(path, why))?;
    entries(path, timeline, Owner::Agent)
}

#[cfg(feature = "rpd")]
pub(in crate::report) fn of_csv(
    path: &Path,
    reader: impl std::io::Read,
    rules: &Rules,
) -> Result<Vec<Entry>, FileError> {
    let mut timeline = Timeline::new(rules);
    rocprof::csv::read(path, reader, &mut |dispatch| timeline.add_kernel(kernel(dispatch)))?;
    entries(path, timeline, Owner::Agent)
}

#[cfg(feature = "rpd")]
pub(in crate::report) fn of_database(
    path: &Path,
    file: &Path,
    rules: &Rules,
) -> Result<Vec<Entry>, FileError> {
    use moeity_core::limits::MAX_RANKS;

    use crate::files::database::{Database, Row};

    let (database, mut timeline) = (Database::open(path, file)?, Timeline::new(rules));
    if !database.is_rpd() {
        database.read_rocprof(&mut |dispatch| timeline.add_kernel(kernel(dispatch)))?;
        return entries(path, timeline, Owner::Agent);
    }
    database.read_rpd(&mut |row| match row {
        Row::Operation { id, dispatch, is_copy } => {
            timeline.add_kernel(Kernel { correlation: Some(id), is_copy, ..kernel(dispatch) })
        }
        Row::Launch { operation, thread: [process, thread], ns } => {
            let thread = timeline.track(process, thread.to_string())?;
            timeline.add_launch((0, operation), thread, ns / 1e3)
        }
        Row::Marker { name, thread: [process, thread], ns } => {
            let time = ns.start / 1e3..ns.end.max(ns.start) / 1e3;
            timeline.add_range((process, || thread.to_string()), name, time, false)
        }
    })?;
    entries(path, timeline, |gpu| Owner::Guess((gpu as usize).min(MAX_RANKS) % MAX_RANKS))
}

fn kernel(Dispatch { gpu, name, ns }: Dispatch<'_>) -> Kernel<'_> {
    let (start, us) = (ns.start / 1e3, (ns.end - ns.start).clamp(0.0, 1e19) / 1e3);
    Kernel { device: gpu, name, start, us, ..Kernel::default() }
}

fn entries(
    path: &Path,
    timeline: Timeline<'_>,
    unnamed: fn(u64) -> Owner,
) -> Result<Vec<Entry>, FileError> {
    let devices = timeline.join(0.0).map_err(|why| FileError::damaged(path, why))?.devices;
    let named = Label::of_file(path).owner(None).filter(|_| devices.len() == 1);
    let entry = |(gpu, (digest, fingerprint))| Entry {
        owner: named.unwrap_or(unnamed(gpu)),
        digest,
        fingerprint: Some(fingerprint),
    };
    Ok(devices.into_iter().map(entry).collect())
}
