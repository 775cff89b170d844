//! A call that writes very much stores past the caches, which the conformance cases are too small for.

use moeity_core::{Combine, Element, Moe, Result, Spec, View, ViewMut, bf16, f16};
use moeity_cpu::{Cpu, InstructionSet};

/// Rows of this length start on a cache line only now and then, and end within a vector.
const HIDDEN: usize = 4099;
const TOKENS: usize = 2100;

fn check<T: Element + PartialEq>(from_f32: fn(f32) -> T) -> Result<()> {
    let rows: Vec<T> = (0..TOKENS * HIDDEN).map(|i| from_f32((i % 251) as f32)).collect();
    let expected: Vec<T> = (0..rows.len()).map(|i| from_f32((i % 251) as f32 / 2.0)).collect();
    for set in InstructionSet::available() {
        let cpu = Cpu::new().instruction_set(set).backend()?;
        let mut output = vec![from_f32(-1.0); rows.len()];
        let combine = Combine::by_assignment(
            View::new(&rows, TOKENS, HIDDEN)?,
            View::new(&[0_i32; TOKENS], TOKENS, 1)?,
            View::new(&[0.5_f32; TOKENS], TOKENS, 1)?,
            ViewMut::new(&mut output, TOKENS, HIDDEN)?,
        );
        Moe::plan(&cpu, &Spec::new(1, 1))?.combine(&cpu.stream()?, combine)?;
        assert!(output == expected, "{set}");
    }
    Ok(())
}

#[test]
fn a_large_combine_writes_every_element() -> Result<()> {
    check(bf16::from_f32)?;
    check(f16::from_f32)?;
    check(|x| x)
}
