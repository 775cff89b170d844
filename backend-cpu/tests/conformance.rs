//! The conformance suite on every instruction set of this machine.

use moeity_conformance::Target;
use moeity_cpu::{Cpu, InstructionSet};

/// The sets take turns at the numbers of threads, so that work is cut in several ways.
fn targets() -> impl Iterator<Item = Target> {
    InstructionSet::available().zip([1, 3, 2].into_iter().cycle()).map(|(set, threads)| {
        Target::new(move |_| Cpu::new().instruction_set(set).threads(threads).backend())
    })
}

#[test]
fn every_instruction_set_has_a_target() {
    assert_eq!(targets().count(), InstructionSet::available().count());
}

moeity_conformance::tests!(targets());
