//! From files and traces to digests, and what the names of other profilers' kernels mean.

use std::collections::{BTreeMap, HashMap};
use std::io::BufRead;
use std::path::Path;

use moeity_core::limits::{MAX_LAYERS, MAX_RANKS};

use super::digest::{Digest, Operations};
use crate::files::events::{self, Event};
use crate::files::{self, Details, Header, Opened, own_times};
use crate::trace::length;
use crate::{Activity, FileError, Trace};

/// Parts of names, in lower case and without underscores.
const COMMUNICATION: &str = "nccl rccl deepep mori:: nvshmem alltoall all2all allreduce allgather \
    reducescatter crossdevicereduce moedispatch moecombine epdispatch epcombine c10d:: gloo: \
    recordparamcomms";
const EXPERTS: &str = "experts fusedmoe fmoe moegemm moewna16 marlinmoe groupedgemm ckmoe";
/// Host operators of further threads, or deeper in, count with those inside them.
const MAX_NESTING: usize = 1024;

/// Whose a digest is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Rank(usize),
    /// The file does not say, so it gets the first free rank from this one on.
    Guess(usize),
}

fn activity_of(name: &str) -> Activity {
    let name = name.to_ascii_lowercase().replace('_', "");
    match [COMMUNICATION, EXPERTS].map(|parts| parts.split(' ').any(|part| name.contains(part))) {
        [true, _] => Activity::Communication,
        [_, true] => Activity::Experts,
        _ => Activity::Work,
    }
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

/// The number after `rank` or, as SGLang names its files, `TP-`.
fn rank_in_name(path: &Path) -> Option<usize> {
    let name = path.file_name()?.to_str()?;
    let (_, rest) = name.rsplit_once("rank").or_else(|| name.rsplit_once("TP-"))?;
    let digits =
        rest.trim_start_matches(['-', '_']).split(|it: char| !it.is_ascii_digit()).next()?;
    digits.parse().ok().filter(|&rank| rank < MAX_RANKS)
}

#[cfg(feature = "rpd")]
fn of_rpd(path: &Path) -> Result<Vec<(Owner, Digest)>, FileError> {
    let mut gpus = BTreeMap::<i64, Digest>::new();
    files::rpd::read(path, &mut |gpu, name, us| {
        if gpus.len() <= MAX_RANKS {
            gpus.entry(gpu)
                .or_default()
                .operations
                .entry(name, || activity_of(name))
                .add(us, || None);
        }
    })?;
    let named = rank_in_name(path).filter(|_| gpus.len() == 1);
    let guess = |gpu: i64| Owner::Guess((gpu as usize).min(MAX_RANKS) % MAX_RANKS);
    Ok(gpus.into_iter().map(|(gpu, it)| (named.map_or(guess(gpu), Owner::Rank), it)).collect())
}

#[cfg(not(feature = "rpd"))]
fn of_rpd(path: &Path) -> Result<Vec<(Owner, Digest)>, FileError> {
    Err(FileError::input(path, "is SQLite, which needs a build with the feature `rpd`"))
}

fn of_json(path: &Path, reader: impl BufRead) -> Result<Vec<(Owner, Digest)>, FileError> {
    let (mut ours, mut foreign) = (BTreeMap::<usize, Digest>::new(), Foreign::default());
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
            None if ours.is_empty() => foreign.add(name, us, &event),
            None => {}
        }
        Ok(())
    })?;
    if !ours.is_empty() || (!preamble.headers.is_empty() && foreign.device.0.is_empty()) {
        for header in preamble.headers {
            let rank = header.rank;
            ours.entry(rank).or_default().header = Some(header);
        }
        // Tools that edit a trace renumber it here, and know nothing of our arguments.
        let stated = preamble.rank.filter(|_| ours.len() == 1);
        let owned = |(rank, digest)| (Owner::Rank(stated.unwrap_or(rank)), digest);
        return Ok(ours.into_iter().map(owned).collect());
    }
    let owner = preamble.rank.or(rank_in_name(path)).map_or(Owner::Guess(0), Owner::Rank);
    let is_host_only = foreign.device.0.is_empty();
    let operations = if is_host_only { foreign.host } else { foreign.device };
    let digest =
        Digest { is_host_only, step_count: foreign.steps, operations, ..Digest::default() };
    Ok(Vec::from_iter((!digest.operations.0.is_empty()).then_some((owner, digest))))
}

/// Another profiler's events.
#[derive(Default)]
struct Foreign {
    steps: u64,
    device: Operations,
    host: Operations,
    /// Each thread's operators that the next may lie inside: their start, end and name.
    open: HashMap<String, Vec<(f64, f64, String)>>,
}

impl Foreign {
    fn add(&mut self, name: String, us: f64, event: &Event) {
        let args = event.args.as_ref();
        let shape = || Some(format!("{:.120}", args?.dims.as_ref()?.to_string()));
        let activity = || match args.is_some_and(|args| args.collective.is_some()) {
            true => Activity::Communication,
            false => activity_of(&name),
        };
        match &*event.cat.as_ref().map_or(String::new(), |cat| cat.0.to_ascii_lowercase()) {
            "gpu_user_annotation" => {}
            _ if name.starts_with("ProfilerStep#") => self.steps += 1,
            "kernel" | "gpu_memcpy" | "gpu_memset" | "memcpy" | "memset" => {
                self.device.entry(&name, activity).add(us, shape);
            }
            "cpu_op" | "operator" | "" if self.device.0.is_empty() => {
                self.host.entry(&name, activity).add(us, shape);
                self.nest(name, us, event);
            }
            _ => {}
        }
    }

    /// Takes an operator's time out of the one around it. PyTorch lists them as they began.
    fn nest(&mut self, name: String, us: f64, event: &Event) {
        /// Times are rounded to this.
        const SLACK_US: f64 = 0.002;
        let thread = format!("{}/{}", event.pid, event.tid);
        let has_room = self.open.len() < MAX_NESTING || self.open.contains_key(&thread);
        let Some(start) = event.ts.filter(|_| has_room).map(|ts| ts.0) else { return };
        let (open, end) = (self.open.entry(thread).or_default(), start + us);
        while open.pop_if(|&mut (from, to, _)| start < from || end > to + SLACK_US).is_some() {}
        if let Some((.., outer)) = open.last() {
            let outer = self.host.entry(outer, Activity::default);
            outer.total_us = (outer.total_us - us).max(0.0);
        }
        if open.len() < MAX_NESTING {
            open.push((start, end, name));
        }
    }
}
