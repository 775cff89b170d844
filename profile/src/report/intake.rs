//! From files and traces to digests.

use std::collections::BTreeMap;
use std::io::BufRead;
use std::path::Path;

use moeity_core::limits::{MAX_LAYERS, MAX_RANKS};

use super::digest::Digest;
use super::foreign::{self, Foreign};
use crate::files::events;
use crate::files::{self, Details, Header, Opened, own_times};
use crate::trace::length;
use crate::{FileError, Trace};

/// Whose a digest is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Rank(usize),
    /// The file does not say, so it gets the first free rank from this one on.
    Guess(usize),
}

pub(super) fn of_trace(trace: &Trace) -> Digest {
    let mut digest = Digest { header: Some(Header::of(trace)), ..Digest::default() };
    for step in &trace.steps {
        let own = own_times(step);
        let details = Details::of_step(trace.rank, step, own[0]);
        digest.add_span("", length(&step.time) as f64 / 1e3, &details);
        for (span, &own) in step.spans.iter().zip(&own[1..]) {
            let details = Details::of_span(trace.rank, step.number, span, own);
            digest.add_span(&span.tag, length(&span.time) as f64 / 1e3, &details);
        }
    }
    digest
}

pub(super) fn of_file(path: &Path) -> Result<Vec<(Owner, Digest)>, FileError> {
    let found = match files::open(path)? {
        Opened::Json(reader) => of_json(path, reader)?,
        Opened::Sqlite => of_rpd(path)?,
    };
    let is_beyond = |owner: &Owner| matches!(owner, Owner::Rank(MAX_RANKS..));
    if found.len() > MAX_RANKS || found.iter().any(|(owner, _)| is_beyond(owner)) {
        return Err(FileError::input(path, format!("has more than {MAX_RANKS} ranks")));
    } else if found.is_empty() {
        return Err(FileError::input(path, "has no kernel and no operator"));
    }
    Ok(found)
}

#[cfg(feature = "rpd")]
fn of_rpd(path: &Path) -> Result<Vec<(Owner, Digest)>, FileError> {
    let mut gpus = BTreeMap::<i64, Digest>::new();
    files::rpd::read(path, &mut |gpu, name, us| {
        if gpus.len() <= MAX_RANKS {
            let operations = &mut gpus.entry(gpu).or_default().operations;
            let activity = operations.activity(name).unwrap_or_else(|| foreign::activity_of(name));
            operations.entry(name).add(activity, us, || None);
        }
    })?;
    let named = foreign::rank_in_name(path).filter(|_| gpus.len() == 1);
    let guess = |gpu: i64| Owner::Guess((gpu as usize).min(MAX_RANKS) % MAX_RANKS);
    Ok(gpus.into_iter().map(|(gpu, it)| (named.map_or(guess(gpu), Owner::Rank), it)).collect())
}

#[cfg(not(feature = "rpd"))]
fn of_rpd(path: &Path) -> Result<Vec<(Owner, Digest)>, FileError> {
    Err(FileError::input(path, "is SQLite, which needs a build with the feature `rpd`"))
}

fn of_json(path: &Path, reader: impl BufRead) -> Result<Vec<(Owner, Digest)>, FileError> {
    let (mut ours, mut theirs) = (BTreeMap::<usize, Digest>::new(), Foreign::default());
    let preamble = events::read(path, reader, &mut |mut event| {
        let us = event.dur.map_or(0.0, |dur| dur.0.max(0.0));
        let name = event.name.take().unwrap_or_default().0;
        match event.args.as_ref().and_then(|args| args.moeity.as_ref()) {
            Some(it) if it.rank >= MAX_RANKS || it.layer >= Some(MAX_LAYERS) => {
                return Err(format!("the limits are {MAX_RANKS} ranks and {MAX_LAYERS} layers"));
            }
            Some(details) => {
                // Our times are whole nanoseconds.
                let us = (us * 1e3).round() / 1e3;
                ours.entry(details.rank).or_default().add_span(&name, us, details);
            }
            None if ours.is_empty() => theirs.add(name, us, &event),
            None => {}
        }
        Ok(())
    })?;
    if !ours.is_empty() || (!preamble.headers.is_empty() && !theirs.has_kernels()) {
        for header in preamble.headers {
            let rank = header.rank;
            ours.entry(rank).or_default().header = Some(header);
        }
        // Tools that edit a trace renumber it here, and know nothing of our arguments.
        let stated = preamble.rank.filter(|_| ours.len() == 1);
        let owned = |(rank, digest)| (Owner::Rank(stated.unwrap_or(rank)), digest);
        return Ok(ours.into_iter().map(owned).collect());
    }
    let owner = preamble.rank.or(foreign::rank_in_name(path)).map_or(Owner::Guess(0), Owner::Rank);
    let digest = theirs.into_digest();
    Ok(Vec::from_iter((!digest.operations.0.is_empty()).then_some((owner, digest))))
}
