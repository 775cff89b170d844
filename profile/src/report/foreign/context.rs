//! Places a kernel in one part and one step, by its launch and the ranges around it.

use std::collections::{HashMap, HashSet};

use super::ranges::{OpenRanges, Ranges};
use super::spool::Record;
use super::steps::{Annotation, Steps};
use crate::report::part::Part;
use crate::report::rules::Rules;

/// A process, and an index into its steps.
pub(super) type StepId = (u64, usize);

/// A thread of the host, or a stream.
#[derive(Clone, Copy)]
pub(super) struct Track(pub u16);

pub(super) struct Launch {
    /// The process of the kernel's stream, and the correlation.
    pub key: (u64, u64),
    pub thread: Track,
    pub time: f64,
}

/// All that is known beside the kernels, in order for searching.
pub(super) struct Context<'a> {
    rules: &'a Rules,
    tracks: Vec<(u64, OpenRanges)>,
    launches: Vec<Launch>,
    pub steps: HashMap<u64, Steps>,
}

impl<'a> Context<'a> {
    pub fn new(
        rules: &'a Rules,
        tracks: Vec<(u64, Ranges)>,
        mut launches: Vec<Launch>,
        annotations: HashMap<u64, Vec<Annotation>>,
    ) -> Self {
        let tracks = Vec::from_iter(tracks.into_iter().map(|(id, it)| (id, OpenRanges::new(it))));
        launches.sort_unstable_by_key(|launch| launch.key);
        let launching: HashSet<_> =
            launches.iter().map(|launch| tracks[usize::from(launch.thread.0)].0).collect();
        let steps = |(id, all)| (id, Steps::new(all, launching.contains(&id)));
        Self { rules, tracks, launches, steps: annotations.into_iter().map(steps).collect() }
    }

    pub fn process_of(&self, kernel: &Record) -> u64 {
        self.tracks[usize::from(kernel.stream)].0
    }

    /// A kernel's part and its step.
    pub fn place(&self, kernel: &Record) -> (Part, Option<StepId>) {
        let (mut process, ref on_stream) = self.tracks[usize::from(kernel.stream)];
        let mut inside = kernel.inside | on_stream.at(kernel.start);
        let found = self.launches.binary_search_by_key(&(process, kernel.correlation), |it| it.key);
        let launch = found.ok().map(|index| &self.launches[index]);
        if let Some(launch) = launch {
            let (launcher, on_thread) = &self.tracks[usize::from(launch.thread.0)];
            (process, inside) = (*launcher, inside | on_thread.at(launch.time));
        }
        let part = match self.rules.decide(kernel.verdict, inside) {
            Part::Unplaced if kernel.is_collective => Part::Collectives,
            part => part,
        };
        let find = |steps: &Steps| steps.find(launch.map(|it| it.time), kernel.start);
        (part, self.steps.get(&process).and_then(find).map(|index| (process, index)))
    }
}
