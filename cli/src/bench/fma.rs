//! Fused multiply-adds at the machine's peak rate: independent chains that stay in registers.

/// Does at least this many f32 multiply-adds.
pub type Spin = fn(usize);

/// A `Spin` over `$chains` vectors of `$lanes`, which is enough to hide the instruction's latency.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! spin {
    ($features:literal, $chains:literal x $lanes:literal, $splat:ident, $fma:ident) => {{
        #[target_feature(enable = $features)]
        fn spin(count: usize) {
            use std::hint::black_box;
            // Whichever operand the instruction adds, the values settle far from the subnormals.
            let (a, b) = black_box(($splat(0.5), $splat(0.5)));
            let mut chains = black_box([a; $chains]);
            for _ in 0..count.div_ceil($chains * $lanes) {
                for chain in &mut chains {
                    *chain = $fma(*chain, a, b);
                }
            }
            black_box(chains);
        }
        // SAFETY: it is chosen only where the machine has the instruction set.
        |count| unsafe { spin(count) }
    }};
}

/// The loop in the widest instruction set that the machine has, unless that is scalar.
pub fn widest() -> Option<Spin> {
    #[cfg(target_arch = "aarch64")]
    use std::arch::aarch64::{vdupq_n_f32, vfmaq_f32};
    #[cfg(target_arch = "x86_64")]
    use std::arch::x86_64::{_mm256_fmadd_ps, _mm256_set1_ps, _mm512_fmadd_ps, _mm512_set1_ps};

    use moeity::backend::InstructionSet;

    match InstructionSet::available().last()? {
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx512 => Some(spin!("avx512f", 12 x 16, _mm512_set1_ps, _mm512_fmadd_ps)),
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx2 => Some(spin!("avx2,fma", 12 x 8, _mm256_set1_ps, _mm256_fmadd_ps)),
        #[cfg(target_arch = "aarch64")]
        InstructionSet::Neon => Some(spin!("neon", 24 x 4, vdupq_n_f32, vfmaq_f32)),
        _ => None,
    }
}
