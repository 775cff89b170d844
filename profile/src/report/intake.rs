//! From files and traces to digests.

use std::collections::BTreeMap;
use std::io::BufRead;
use std::path::Path;

use moeity_core::limits::{MAX_LAYERS, MAX_RANKS};

use super::digest::Digest;
use super::foreign::{self, Chrome};
use super::memo::Memo;
use super::part::Part;
use super::roster::{Entry, Owner};
use super::rules::Rules;
use crate::files::events;
use crate::files::{self, Details, Header, Opened, own_times};
use crate::trace::length;
use crate::{Activity, FileError, Trace};

/// Places our own spans.
struct SpanParts<'a>(&'a Rules, Memo<Part>);

impl SpanParts<'_> {
    fn add(&mut self, digest: &mut Digest, name: &str, us: f64, details: &Details) {
        let Self(rules, work) = self;
        let part = match details.activity() {
            _ if details.phase.is_some() => Part::Rest,
            Activity::Work => work.get(name, |tag| rules.of_span(tag, Activity::Work)),
            activity => rules.of_span(name, activity),
        };
        digest.add_span(name, part, us, details);
    }
}

pub(super) fn of_trace(trace: &Trace, rules: &Rules) -> Entry {
    let mut digest = Digest { header: Some(Header::of(trace)), ..Digest::default() };
    let mut parts = SpanParts(rules, Memo::default());
    for step in &trace.steps {
        let own = own_times(step);
        let details = Details::of_step(trace.rank, step, own[0]);
        parts.add(&mut digest, "", length(&step.time) as f64 / 1e3, &details);
        for (span, &own) in step.spans.iter().zip(&own[1..]) {
            let details = Details::of_span(trace.rank, step.number, span, own);
            parts.add(&mut digest, &span.tag, length(&span.time) as f64 / 1e3, &details);
        }
    }
    Entry { owner: Owner::rank(trace.rank), digest, fingerprint: None }
}

pub(super) fn of_file(path: &Path, rules: &Rules) -> Result<Vec<Entry>, FileError> {
    let found = match files::open(path)? {
        Opened::Json(reader) => of_json(path, reader, rules)?,
        #[cfg(feature = "rpd")]
        Opened::Csv(reader) => foreign::of_csv(path, reader, rules)?,
        #[cfg(feature = "rpd")]
        Opened::Sqlite(copy) => foreign::of_database(path, copy.as_deref().unwrap_or(path), rules)?,
    };
    let is_beyond = |it: &Entry| matches!(it.owner, Owner::Seat(seat) if seat.rank >= MAX_RANKS);
    if found.len() > MAX_RANKS || found.iter().any(is_beyond) {
        return Err(FileError::input(path, format!("has more than {MAX_RANKS} ranks")));
    } else if found.is_empty() {
        return Err(FileError::leftover(path, "has no kernel and no operator"));
    }
    Ok(found)
}

fn of_json(path: &Path, reader: impl BufRead, rules: &Rules) -> Result<Vec<Entry>, FileError> {
    let (mut ours, mut theirs) = (BTreeMap::<usize, Digest>::new(), Chrome::new(rules));
    let mut parts = SpanParts(rules, Memo::default());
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
                parts.add(ours.entry(details.rank).or_default(), &name, us, details);
            }
            None if ours.is_empty() => theirs.add(name, us, &event)?,
            None => {}
        }
        Ok(())
    })?;
    if !preamble.rocprof.is_empty() {
        return foreign::of_rocprof(path, &preamble.rocprof, rules);
    } else if ours.is_empty() && (preamble.headers.is_empty() || theirs.has_kernels()) {
        return theirs.into_entries(path, &preamble).map_err(|why| FileError::damaged(path, why));
    }
    for header in preamble.headers {
        let rank = header.rank;
        ours.entry(rank).or_default().header = Some(header);
    }
    // Tools that edit a trace renumber it here, and know nothing of our arguments.
    let stated = preamble.rank.filter(|_| ours.len() == 1);
    let entry = |(rank, digest)| Entry {
        owner: Owner::rank(stated.unwrap_or(rank)),
        digest,
        fingerprint: None,
    };
    Ok(ours.into_iter().map(entry).collect())
}
