//! The conformance suite on every instruction set of this machine.

use moeity_conformance::Target;
use moeity_cpu::{Cpu, InstructionSet};

/// Each set has its own number of threads, so that work is cut in several ways.
fn targets() -> impl Iterator<Item = Target> {
    InstructionSet::available().zip([1, 3, 2]).map(|(set, threads)| {
        Target::new(move |_| Cpu::new().instruction_set(set).threads(threads).backend())
    })
}

moeity_conformance::tests!(targets());
