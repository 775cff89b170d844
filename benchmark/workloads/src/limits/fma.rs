//! Fused multiply-adds at the peak rate: independent chains that stay in registers.

use std::time::Duration;

use super::on_threads;

/// The loop of f32 multiply-adds in the widest instruction set that the host has.
#[derive(Clone, Copy)]
pub struct MultiplyAdds(fn(usize));

impl MultiplyAdds {
    /// `None` if the host has no vector instruction whose peak is known here.
    pub fn widest() -> Option<Self> {
        widest_fma().map(Self)
    }

    /// Does at least `count` of them.
    pub fn time(self, threads: usize, count: usize) -> Duration {
        let parts = 128 * threads;
        on_threads(threads, std::iter::repeat_n(count.div_ceil(parts), parts), self.0)
    }
}

/// A function that does so many multiply-adds, in enough chains to fill every pipe.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! chains {
    ($features:literal, $chains:literal, $lanes:literal, $splat:ident, $step:expr) => {{
        #[target_feature(enable = $features)]
        fn run(count: usize) {
            use std::hint::black_box;
            let (a, b) = black_box(($splat(0.5), $splat(1e-9)));
            let mut sums = black_box([a; $chains]);
            for _ in 0..count.div_ceil($chains * $lanes) {
                for sum in &mut sums {
                    *sum = $step(a, b, *sum);
                }
            }
            black_box(sums);
        }
        // SAFETY: `widest_fma` returns this only on a CPU that has the features.
        Some(|count| unsafe { run(count) })
    }};
}

fn widest_fma() -> Option<fn(usize)> {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::*;
        if is_x86_feature_detected!("avx512f") {
            return chains!("avx512f", 16, 16, _mm512_set1_ps, _mm512_fmadd_ps);
        } else if is_x86_feature_detected!("fma") {
            return chains!("avx,fma", 12, 8, _mm256_set1_ps, _mm256_fmadd_ps);
        }
    }
    #[cfg(target_arch = "aarch64")]
    if std::arch::is_aarch64_feature_detected!("neon") {
        use std::arch::aarch64::*;
        return chains!("neon", 24, 4, vdupq_n_f32, |a, b, sum| vfmaq_f32(sum, a, b));
    }
    None
}
