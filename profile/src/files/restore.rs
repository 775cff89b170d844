//! From our own JSON back to traces.

use std::collections::BTreeMap;
use std::io::BufRead;
use std::ops::Range;
use std::path::Path;

use moeity_core::limits::MAX_RANKS;

use super::events::{self, Event};
use super::{FileError, Header};
use crate::{Span, StepTrace, Trace};

/// Times stay below this, so that nothing added to one overflows.
const LATEST_NS: u64 = 1 << 62;

pub(super) fn traces(path: &Path, reader: impl BufRead) -> Result<Vec<Trace>, FileError> {
    let mut ranks = BTreeMap::<usize, BTreeMap<u64, StepTrace>>::new();
    let mut keep = |event: Event| {
        let Some(details) = event.args.and_then(|args| args.moeity) else { return Ok(()) };
        let (ts, dur) = event.ts.zip(event.dur).ok_or("an event lacks `ts` or `dur`")?;
        let [start, length] = [ts, dur].map(|time| ((time.0 * 1e3).round() as u64).min(LATEST_NS));
        let (time, queued) = (start..start + length, details.queued_ns.map(|[from, to]| from..to));
        let step = ranks.entry(details.rank).or_default().entry(details.step).or_default();
        if let Some(kind) = details.kind() {
            (step.number, step.kind) = (details.step, kind);
            (step.queued, step.time) = (queued.unwrap_or(time.clone()), time);
            return Ok(());
        }
        step.spans.push(Span {
            tag: details.tag(&event.name.unwrap_or_default().0).into(),
            layer: details.layer,
            activity: details.activity(),
            depth: details.depth,
            time,
            queued,
            shape: details.typed_shape(),
            rows: details.rows,
            experts_used: details.experts_used,
            bytes: details.bytes,
            flops: details.flops,
        });
        Ok(())
    };
    let events::Preamble { headers, base_ns, rank, .. } = events::read(path, reader, &mut keep)?;
    if headers.is_empty() {
        return Err(FileError::input(
            path,
            "was not written by moeity, so it can only be analysed",
        ));
    }
    let rebase = |Range { start, end }: &mut Range<u64>| {
        for time in [start, end] {
            *time = time.saturating_add(base_ns).min(LATEST_NS);
        }
    };
    // Tools that edit a trace renumber it only there, and the analysis follows them.
    let stated = rank.filter(|_| headers.len() == 1);
    let restore = |header: Header| {
        let mut trace = header.into_trace();
        trace.steps = ranks.remove(&trace.rank).unwrap_or_default().into_values().collect();
        trace.rank = stated.unwrap_or(trace.rank);
        if trace.rank >= MAX_RANKS || trace.ranks > MAX_RANKS {
            return Err(FileError::input(path, format!("has more than {MAX_RANKS} ranks")));
        }
        for step in &mut trace.steps {
            [&mut step.time, &mut step.queued].into_iter().for_each(rebase);
            for span in &mut step.spans {
                span.queued.iter_mut().chain([&mut span.time]).for_each(rebase);
            }
        }
        Ok(trace)
    };
    headers.into_iter().map(restore).collect()
}
