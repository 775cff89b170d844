//! Gathers a file's kernels, launches, ranges and steps, in any order, and then joins them.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::ops::Range;

use moeity_core::limits::MAX_RANKS;

use super::context::{Context, Launch, Track};
use super::intervals::Intervals;
use super::ranges::Ranges;
use super::spool::{Record, Spool};
use super::steps::Annotation;
use super::tally::Tally;
use crate::report::digest::{Digest, MAX_NAMES, OTHERS};
use crate::report::memo::Memo;
use crate::report::roster::Fingerprint;
use crate::report::rules::{RuleSet, Rules, Verdict};

/// Launches, steps and the ranges that a rule names, which are all held in memory.
const MAX_HELD: usize = 1 << 26;
const NO_LAUNCH: u64 = u64::MAX;

#[derive(Default)]
pub(super) struct Kernel<'a> {
    pub device: u64,
    pub name: &'a str,
    pub start: f64,
    pub us: f64,
    pub stream: Option<Track>,
    /// The same as its launch's.
    pub correlation: Option<u64>,
    pub is_copy: bool,
    /// The collective that the profiler says it is of.
    pub collective: Option<&'a str>,
    pub shape: Option<String>,
}

pub(super) struct Timeline<'a> {
    rules: &'a Rules,
    kernel_names: Memo<(u16, Verdict)>,
    range_names: Memo<RuleSet>,
    names: Vec<Box<str>>,
    /// By name: the longest call that has a shape.
    shapes: HashMap<u16, (f64, String)>,
    devices: BTreeMap<u64, u16>,
    track_ids: HashMap<(u64, String), Track>,
    /// Each track's process and ranges. The first stands for an unknown stream.
    tracks: Vec<(u64, Ranges)>,
    annotations: HashMap<u64, Vec<Annotation>>,
    launches: Vec<Launch>,
    held: usize,
    kernels: Spool,
}

/// What a file's devices did, and the steps of each process.
pub(super) struct Joined {
    pub devices: BTreeMap<u64, (Digest, Fingerprint)>,
    pub step_counts: HashMap<u64, u64>,
}

impl<'a> Timeline<'a> {
    pub fn new(rules: &'a Rules) -> Self {
        Self {
            rules,
            kernel_names: Memo::default(),
            range_names: Memo::default(),
            names: vec![OTHERS.into()],
            shapes: HashMap::new(),
            devices: BTreeMap::new(),
            track_ids: HashMap::new(),
            tracks: vec![Default::default()],
            annotations: HashMap::new(),
            launches: Vec::new(),
            held: 0,
            kernels: Spool::new(),
        }
    }

    pub fn track(&mut self, process: u64, name: String) -> Result<Track, String> {
        let key = (process, name);
        if let Some(&track) = self.track_ids.get(&key) {
            return Ok(track);
        }
        let id = u16::try_from(self.tracks.len());
        let track = Track(id.map_err(|_| format!("the limit is {} threads", u16::MAX))?);
        self.tracks.push((process, Vec::new()));
        self.track_ids.insert(key, track);
        Ok(track)
    }

    /// An operator or an annotation. Its track is named only if it is kept, as few are.
    pub fn add_range(
        &mut self,
        (process, track): (u64, impl FnOnce() -> String),
        name: &str,
        time: Range<f64>,
        is_on_device: bool,
    ) -> Result<(), String> {
        if let Some(step) = Annotation::new(name, time.clone(), is_on_device) {
            self.annotations.entry(process).or_default().push(step);
            return self.hold();
        }
        let rules = self.range_names.get(name, |name| self.rules.of_range(name));
        if rules == 0 {
            return Ok(());
        }
        let Track(track) = self.track(process, track())?;
        self.tracks[usize::from(track)].1.push((time, rules));
        self.hold()
    }

    /// `key` is the process of the kernel's stream, or 0 if it has none, and its correlation.
    pub fn add_launch(&mut self, key: (u64, u64), thread: Track, time: f64) -> Result<(), String> {
        self.launches.push(Launch { key, thread, time });
        self.hold()
    }

    pub fn add_kernel(&mut self, kernel: Kernel<'_>) -> Result<(), String> {
        let Kernel { start, us, is_copy, collective, .. } = kernel;
        let next = self.devices.len() as u16;
        let device = *self.devices.entry(kernel.device).or_insert(next);
        if self.devices.len() > MAX_RANKS {
            return Err(format!("the limit is {MAX_RANKS} ranks"));
        }
        let (name, verdict) = self.kernel_names.get(kernel.name, |name| {
            let has_room = self.names.len() <= MAX_NAMES;
            self.names.extend(has_room.then(|| name.into()));
            (if has_room { self.names.len() as u16 - 1 } else { 0 }, self.rules.of_kernel(name))
        });
        let is_longest = |_: &String| self.shapes.get(&name).is_none_or(|it| us >= it.0);
        if let Some(shape) = kernel.shape.filter(is_longest) {
            self.shapes.insert(name, (us, shape));
        }
        let of_range = |name| self.range_names.get(name, |name| self.rules.of_range(name));
        let record = Record {
            device,
            name,
            stream: kernel.stream.map_or(0, |track| track.0),
            is_copy,
            is_collective: collective.is_some(),
            verdict,
            inside: collective.map_or(0, of_range),
            correlation: kernel.correlation.unwrap_or(NO_LAUNCH),
            start,
            us,
        };
        self.kernels.push(record).map_err(spool_failure)
    }

    fn hold(&mut self) -> Result<(), String> {
        self.held += 1;
        match self.held <= MAX_HELD {
            true => Ok(()),
            false => Err(format!("the limit is {MAX_HELD} launches and ranges")),
        }
    }

    /// `base_us` puts the file's times on the host's clock.
    pub fn join(mut self, base_us: f64) -> Result<Joined, String> {
        let context = Context::new(self.rules, self.tracks, self.launches, self.annotations);
        let mut tallies = Vec::from_iter(self.devices.iter().map(|_| Tally::default()));
        let count = |kernel: Record| {
            let (tally, (part, step)) =
                (&mut tallies[usize::from(kernel.device)], context.place(&kernel));
            let shape = || self.shapes.get(&kernel.name).map(|it| it.1.clone());
            let name = &self.names[usize::from(kernel.name)];
            tally.digest.operations.entry(name).add(part, kernel.us, shape);
            tally.add(&kernel, part, step, &context);
        };
        self.kernels.for_each(count).map_err(spool_failure)?;

        let union = |tally: &mut Tally| Intervals::union(std::mem::take(&mut tally.all_to_all));
        let all_to_all = Vec::from_iter(tallies.iter_mut().map(union));
        let mut covers = vec![Vec::new(); tallies.len()];
        let cover = |kernel: Record| {
            let (device, time) = (usize::from(kernel.device), kernel.time());
            let is_beside = !kernel.is_copy && !all_to_all[device].meeting(&time).is_empty();
            if is_beside && !context.place(&kernel).0.activity().is_communication() {
                covers[device].push(time);
            }
        };
        self.kernels.for_each(cover).map_err(spool_failure)?;

        let finish = |(device, index): (u64, u16)| {
            let index = usize::from(index);
            let cover = Intervals::union(std::mem::take(&mut covers[index]));
            let mut tally = std::mem::take(&mut tallies[index]);
            tally.digest.overlap = Some(all_to_all[index].behind(&cover));
            (device, tally.finish(&cover, &context, base_us))
        };
        let step_counts = context.steps.iter().map(|(&id, steps)| (id, steps.count(0))).collect();
        Ok(Joined { devices: self.devices.into_iter().map(finish).collect(), step_counts })
    }
}

fn spool_failure(cause: io::Error) -> String {
    format!("its kernels cannot be kept in a temporary file (see TMPDIR): {cause}")
}
