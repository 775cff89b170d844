//! Other profilers' events, and what the names of their kernels and files mean.

use std::collections::HashMap;
use std::path::Path;

use moeity_core::limits::MAX_RANKS;

use super::digest::{Digest, Operations};
use crate::Activity;
use crate::files::events::Event;

/// Parts of names, in lower case and without underscores.
const COMMUNICATION: &str = "nccl rccl deepep mori:: nvshmem alltoall all2all allreduce allgather \
    reducescatter crossdevicereduce moedispatch moecombine epdispatch epcombine c10d:: gloo: \
    recordparamcomms";
const EXPERTS: &str = "experts fusedmoe fmoe moegemm moewna16 marlinmoe groupedgemm ckmoe";
/// Host operators of further threads, or deeper in, count with those inside them.
const MAX_NESTING: usize = 1024;

pub(super) fn activity_of(name: &str) -> Activity {
    let (mut letters, mut starts_word, mut last) = (String::new(), Vec::new(), '_');
    for letter in name.chars() {
        if letter != '_' {
            letters.push(letter.to_ascii_lowercase());
            let is_start = !last.is_alphabetic() || (last.is_lowercase() && letter.is_uppercase());
            starts_word.resize(letters.len(), is_start);
        }
        last = letter;
    }
    // `small_reduce` is no all-reduce: a part that spans words starts where one does.
    let is_meant = |(at, part): (usize, &str)| {
        starts_word[at] || !starts_word[at..at + part.len()].contains(&true)
    };
    let has = |parts: &str| parts.split(' ').any(|it| letters.match_indices(it).any(is_meant));
    match [COMMUNICATION, EXPERTS].map(has) {
        [true, _] => Activity::Communication,
        [_, true] => Activity::Experts,
        _ => Activity::Work,
    }
}

/// The number after `rank` or, as SGLang names its files, `TP-`.
pub(super) fn rank_in_name(path: &Path) -> Option<usize> {
    let name = path.file_name()?.to_str()?;
    let after = |word: &str| {
        let rest = name.rsplit_once(word)?.1.trim_start_matches(['-', '_']);
        rest.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok()
    };
    after("rank").or_else(|| after("TP-")).filter(|&rank| rank < MAX_RANKS)
}

#[derive(Default)]
pub(super) struct Foreign {
    steps: u64,
    device: Operations,
    host: Operations,
    /// Each thread's operators that the next may lie inside.
    open: HashMap<String, Vec<Operator>>,
}

struct Operator {
    name: String,
    activity: Activity,
    start: f64,
    end: f64,
}

impl Foreign {
    pub fn add(&mut self, name: String, us: f64, event: &Event) {
        let args = event.args.as_ref();
        let add = |operations: &mut Operations| {
            let activity = match args.is_some_and(|args| args.collective.is_some()) {
                true => Activity::Communication,
                false => operations.activity(&name).unwrap_or_else(|| activity_of(&name)),
            };
            let shape = || Some(format!("{:.120}", args?.dims.as_ref()?.to_string()));
            operations.entry(&name).add(activity, us, shape);
            activity
        };
        match &*event.cat.as_ref().map_or(String::new(), |cat| cat.0.to_ascii_lowercase()) {
            "gpu_user_annotation" => {}
            _ if name.starts_with("ProfilerStep#") => self.steps += 1,
            "kernel" | "gpu_memcpy" | "gpu_memset" | "memcpy" | "memset" => {
                _ = add(&mut self.device)
            }
            "cpu_op" | "operator" | "" if !self.has_kernels() => {
                let activity = add(&mut self.host);
                self.nest(name, activity, us, event);
            }
            _ => {}
        }
    }

    pub fn has_kernels(&self) -> bool {
        !self.device.0.is_empty()
    }

    /// The kernels, or the host's operators if there is none.
    pub fn into_digest(self) -> Digest {
        let is_host_only = !self.has_kernels();
        let operations = if is_host_only { self.host } else { self.device };
        Digest { is_host_only, step_count: self.steps, operations, ..Digest::default() }
    }

    /// Takes an operator's time out of the one around it. PyTorch lists them as they began.
    fn nest(&mut self, name: String, activity: Activity, us: f64, event: &Event) {
        /// Times are rounded to this.
        const SLACK_US: f64 = 0.002;
        let thread = format!("{}/{}", event.pid, event.tid);
        let has_room = self.open.len() < MAX_NESTING || self.open.contains_key(&thread);
        let Some(start) = event.ts.filter(|_| has_room).map(|ts| ts.0) else { return };
        let (open, end) = (self.open.entry(thread).or_default(), start + us);
        while open.pop_if(|outer| start < outer.start || end > outer.end + SLACK_US).is_some() {}
        if let Some(outer) = open.last() {
            self.host.entry(&outer.name).subtract(outer.activity, us);
        }
        if open.len() < MAX_NESTING {
            open.push(Operator { name, activity, start, end });
        }
    }
}
