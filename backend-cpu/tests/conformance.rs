//! The conformance suite on every instruction set of this machine.

use moeity_conformance::{Target, sample_outputs};
use moeity_core::{Precision, WeightFormat};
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

/// What `docs/numerics.md` promises.
#[test]
fn instruction_sets_agree_to_the_bit_unless_they_multiply_in_bf16() {
    for precision in [Precision::F32, Precision::F16, Precision::BF16, Precision::Int8] {
        let outputs =
            |set| sample_outputs(&Cpu::new().instruction_set(set).backend().unwrap(), precision);
        let expected = outputs(InstructionSet::Scalar);
        for set in InstructionSet::available().skip(1) {
            for ((format, found), (_, expected)) in outputs(set).iter().zip(&expected) {
                let is_bf16 = match precision {
                    Precision::F32 => false,
                    Precision::F16 => *format == WeightFormat::BF16,
                    Precision::Int8 => !format.takes_int8(),
                    _ => true,
                };
                let may_differ = is_bf16 && set == InstructionSet::Avx512Bf16;
                assert!(may_differ || found == expected, "{format} in {precision} on {set}");
            }
        }
    }
}
