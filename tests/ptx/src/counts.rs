//! What a launch executes: instructions, loads from global memory, and conflicts among the banks
//! of shared memory.

use std::ops::{AddAssign, Range};

use crate::Kernel;
use crate::instructions::Kind;
use crate::loops::main_loop;
use crate::registers::{LANES, Mask, has};

const BANKS: usize = 32;

/// Sums over some of a kernel's instructions. They are PTX's, of which ptxas merges and splits some.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Counts {
    /// Instructions that a warp issued, whether or not their predicate held.
    pub instructions: u64,
    /// Of those, the `mma`.
    pub products: u64,
    /// Bytes read from the watched global memory, in accesses of 1, 2, 4, 8, and 16 or more bytes.
    /// Lanes that read the same address in one instruction count once.
    pub loaded: [u64; 5],
    /// Passes over shared memory beyond those that the accesses' widths need.
    pub bank_conflicts: u64,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.instructions += other.instructions;
        self.products += other.products;
        self.loaded.iter_mut().zip(other.loaded).for_each(|(sum, bytes)| *sum += bytes);
        self.bank_conflicts += other.bank_conflicts;
    }
}

/// The counts of a launch.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// Of the whole kernel.
    pub all: Counts,
    /// Of the innermost loops that both multiply matrices and read global memory.
    pub main_loop: Counts,
    /// A line for each instruction of those loops that had bank conflicts.
    pub conflicts: Vec<String>,
}

/// The counts of each instruction, while a launch runs.
pub(crate) struct Meter {
    watched: Range<usize>,
    counts: Vec<Counts>,
    at: usize,
}

impl Meter {
    pub fn new(kernel: &Kernel, watched: Range<usize>) -> Self {
        Self { watched, counts: vec![Counts::default(); kernel.instructions.len()], at: 0 }
    }

    /// The accesses that follow are this instruction's.
    pub fn issue(&mut self, at: usize, kind: Kind) {
        self.at = at;
        self.counts[at].instructions += 1;
        self.counts[at].products += u64::from(kind == Kind::Product);
    }

    pub fn load_global(&mut self, addresses: &[usize; LANES], lanes: Mask, bytes: usize) {
        let is_watched =
            |&lane: &usize| has(lanes, lane) && self.watched.contains(&addresses[lane]);
        let mut distinct = Vec::from_iter((0..LANES).filter(is_watched).map(|it| addresses[it]));
        distinct.sort_unstable();
        distinct.dedup();
        self.counts[self.at].loaded[bytes.ilog2().min(4) as usize] +=
            (distinct.len() * bytes) as u64;
    }

    /// A pass serves one 4-byte word of each bank, to any number of lanes. Wider accesses go in
    /// phases of 128 bytes: half a warp at 8 bytes, and a quarter at 16, as do `ldmatrix`'s rows.
    pub fn access_shared(&mut self, offsets: &[usize; LANES], lanes: Mask, bytes: usize) {
        let unit = bytes.max(4);
        let per_phase = 4 * BANKS / unit;
        for first in (0..LANES).step_by(per_phase) {
            let active = (first..first + per_phase).filter(|&lane| has(lanes, lane));
            // Accesses are aligned, so two share all of their banks or none.
            let mut units = Vec::from_iter(active.map(|lane| offsets[lane] / unit));
            units.sort_unstable();
            units.dedup();
            let mut passes = [0u64; BANKS];
            units.iter().for_each(|unit| passes[unit % per_phase] += 1);
            self.counts[self.at].bank_conflicts += passes.into_iter().fold(1, u64::max) - 1;
        }
    }

    pub fn report(self, kernel: &Kernel) -> Report {
        let (mut report, in_loop) = (Report::default(), main_loop(&kernel.instructions));
        for (at, counts) in self.counts.into_iter().enumerate() {
            report.all += counts;
            if in_loop[at] {
                report.main_loop += counts;
                let Counts { bank_conflicts, instructions, .. } = counts;
                report.conflicts.extend((bank_conflicts > 0).then(|| {
                    let (name, statement) = (&kernel.name, &kernel.instructions[at].statement);
                    format!("{name}, {statement}: {bank_conflicts} bank conflicts in {instructions} runs")
                }));
            }
        }
        report
    }
}
