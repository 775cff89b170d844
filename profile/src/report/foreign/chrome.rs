//! PyTorch's Chrome JSON: one rank's, or SGLang's merge of several.

use std::collections::HashMap;
use std::path::Path;

use moeity_core::limits::MAX_RANKS;
use serde_json::Value;

use super::host::{Operator, Operators};
use super::label::Label;
use super::timeline::{Joined, Kernel, Timeline};
use crate::files::events::{Event, Preamble};
use crate::report::digest::Digest;
use crate::report::memo::Memo;
use crate::report::part::Part;
use crate::report::roster::{Entry, Fingerprint, Owner};
use crate::report::rules::Rules;

pub(in crate::report) struct Chrome<'a> {
    rules: &'a Rules,
    timeline: Timeline<'a>,
    operator_parts: Memo<Part>,
    /// Only a merged trace has labels.
    ids: HashMap<Option<Label>, usize>,
    processes: Vec<Process>,
}

struct Process {
    label: Option<Label>,
    /// `None` once it has a kernel.
    operators: Option<Operators>,
}

impl<'a> Chrome<'a> {
    pub fn new(rules: &'a Rules) -> Self {
        Self {
            rules,
            timeline: Timeline::new(rules),
            operator_parts: Memo::default(),
            ids: HashMap::new(),
            processes: Vec::new(),
        }
    }

    pub fn has_kernels(&self) -> bool {
        self.processes.iter().any(|process| process.operators.is_none())
    }

    pub fn add(&mut self, name: String, us: f64, event: &Event) -> Result<(), String> {
        let index = self.process(event.pid.as_str().and_then(Label::of_process))?;
        let (id, args, start) =
            (index as u64, event.args.as_ref(), event.ts.map_or(0.0, |it| it.0));
        let track = || format!("{}/{}", id_text(&event.pid), id_text(&event.tid));
        let correlation = args.and_then(|args| whole_number(args.correlation.as_ref()?));
        let collective = args.and_then(|it| Some(it.collective.as_ref()?.as_str().unwrap_or("")));
        let shape = || Some(format!("{:.120}", args?.dims.as_ref()?.to_string()));
        let (timeline, time) = (&mut self.timeline, start..start + us);
        match &*event.cat.as_ref().map_or(String::new(), |cat| cat.0.to_ascii_lowercase()) {
            "gpu_user_annotation" => timeline.add_range((id, track), &name, time, true),
            _ if name.starts_with("ProfilerStep#") => {
                timeline.add_range((id, track), &name, time, false)
            }
            category @ ("kernel" | "gpu_memcpy" | "gpu_memset" | "memcpy" | "memset") => {
                self.processes[index].operators = None;
                let stream = Some(timeline.track(id, track())?);
                timeline.add_kernel(Kernel {
                    device: id,
                    name: &name,
                    start,
                    us,
                    stream,
                    correlation,
                    is_copy: category != "kernel",
                    collective,
                    shape: shape(),
                })
            }
            "cuda_runtime" | "cuda_driver" | "runtime" if let Some(correlation) = correlation => {
                let thread = timeline.track(id, track())?;
                timeline.add_launch((id, correlation), thread, start)
            }
            "user_annotation" => timeline.add_range((id, track), &name, time, false),
            "cpu_op" | "operator" | "" => {
                timeline.add_range((id, track), &name, time, false)?;
                let Some(operators) = &mut self.processes[index].operators else { return Ok(()) };
                let part = match self.operator_parts.get(&name, |it| self.rules.of_kernel(it).part)
                {
                    Part::Unplaced if collective.is_some() => Part::Collectives,
                    part => part,
                };
                operators.operations.entry(&name).add(part, us, shape);
                if event.ts.is_some() {
                    operators.nest(track(), Operator { name, part, start, end: start + us }, us);
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn process(&mut self, label: Option<Label>) -> Result<usize, String> {
        let index = *self.ids.entry(label).or_insert(self.processes.len());
        if index > MAX_RANKS {
            return Err(format!("the limit is {MAX_RANKS} ranks"));
        } else if index == self.processes.len() {
            self.processes.push(Process { label, operators: Some(Operators::default()) });
        }
        Ok(index)
    }

    /// Each rank's kernels, or its host's operators if it has none.
    pub fn into_entries(self, path: &Path, preamble: &Preamble) -> Result<Vec<Entry>, String> {
        let Joined { mut devices, step_counts } =
            self.timeline.join(preamble.base_ns as f64 / 1e3)?;
        let labelled = self.processes.iter().filter_map(|process| process.label?.rank);
        let stage_ranks = labelled.max().map_or(0, |last| last + 1);
        let entry = |(id, process): (u64, Process)| {
            let (mut digest, fingerprint) = devices.remove(&id).or_else(|| {
                let operations =
                    Some(process.operators?.operations).filter(|it| !it.0.is_empty())?;
                let step_count = step_counts.get(&id).copied().unwrap_or(0);
                let mut fingerprint = Fingerprint::default();
                operations.0.values().for_each(|it| fingerprint.add(0.0, it.total_us()));
                let digest = Digest { is_host_only: true, step_count, ..Digest::default() };
                Some((Digest { operations, ..digest }, fingerprint))
            })?;
            let (label, rank) = match process.label {
                // A merged trace's `distributedInfo` is only its first rank's.
                Some(it) => (it, it.rank.map(|rank| it.pipeline.unwrap_or(0) * stage_ranks + rank)),
                None => (Label::of_file(path), preamble.rank),
            };
            (digest.job_ranks, digest.expert_rank) = (preamble.world_size, label.expert);
            let owner = label.owner(rank).unwrap_or(Owner::Guess(0));
            let fingerprint = Fingerprint { is_merged: process.label.is_some(), ..fingerprint };
            Some(Entry { owner, digest, fingerprint: Some(fingerprint) })
        };
        Ok((0..).zip(self.processes).filter_map(entry).collect())
    }
}

fn whole_number(value: &Value) -> Option<u64> {
    value.as_u64().or_else(|| value.as_f64().map(|float| float as u64))
}

/// The same for `7` and `7.0`.
fn id_text(id: &Value) -> String {
    whole_number(id).map_or_else(|| format!("{:.100}", id.to_string()), |it| it.to_string())
}
