//! The instruction sets, and the code that each one runs.

use std::fmt;

use moeity_core::Backend;

use crate::Parts;
#[cfg(target_arch = "aarch64")]
use crate::lanes::arm::Pair;
#[cfg(target_arch = "x86_64")]
use crate::lanes::x86::{Ymm, Zmm};
use crate::multiply::TileKernels;
use crate::simd::Scalar;
#[cfg(target_arch = "aarch64")]
use crate::simd::arm::Neon;
#[cfg(target_arch = "x86_64")]
use crate::simd::x86::{Avx2, Avx512, Avx512Bf16, Avx512Vnni};

/// What the CPU backend computes with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum InstructionSet {
    /// Any machine. Without a fused multiply-add in hardware it is slow.
    Scalar,
    /// AVX2, with FMA and F16C.
    Avx2,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
    /// 64-bit Arm.
    Neon,
    /// AVX-512 with VBMI, and VNNI's dot products of bytes.
    Avx512Vnni,
    /// AVX-512 with those, and dot products of bf16.
    Avx512Bf16,
    /// 64-bit Arm with dot products of bytes.
    NeonDot,
}

impl InstructionSet {
    /// Those that this machine has, the narrowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        use InstructionSet::*;
        let all = [Scalar, Neon, NeonDot, Avx2, Avx512, Avx512Vnni, Avx512Bf16];
        all.into_iter().filter(|set| set.is_available())
    }

    pub(crate) fn widest() -> Self {
        Self::available().last().unwrap_or(Self::Scalar)
    }

    fn is_available(self) -> bool {
        match self {
            Self::Scalar => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Avx2::detect().is_some(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Avx512::detect().is_some(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni => Avx512Vnni::detect().is_some(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16 => Avx512Bf16::detect().is_some(),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => Neon::detect().is_some(),
            #[cfg(target_arch = "aarch64")]
            Self::NeonDot => std::arch::is_aarch64_feature_detected!("dotprod"),
            _ => false,
        }
    }

    /// `None` if the machine lacks it.
    pub(crate) fn backend(self, parts: Parts) -> Option<Backend> {
        if !self.is_available() {
            return None;
        }
        // SAFETY: each arm names only what its set has, and the machine has the set.
        let backend = unsafe {
            match self {
                #[cfg(target_arch = "x86_64")]
                Self::Avx2 => parts.backend(Avx2::assume(), TileKernels::of::<Ymm>()),
                #[cfg(target_arch = "x86_64")]
                Self::Avx512 => parts.backend(Avx512::assume(), TileKernels::of::<Ymm>()),
                #[cfg(target_arch = "x86_64")]
                Self::Avx512Vnni => parts.backend(Avx512::assume(), TileKernels::of::<Zmm>()),
                #[cfg(target_arch = "x86_64")]
                Self::Avx512Bf16 => parts.backend(Avx512::assume(), TileKernels::with_bf16()),
                #[cfg(target_arch = "aarch64")]
                Self::Neon => parts.backend(Neon::assume(), TileKernels::of::<Pair<false>>()),
                #[cfg(target_arch = "aarch64")]
                Self::NeonDot => parts.backend(Neon::assume(), TileKernels::of::<Pair<true>>()),
                _ => parts.backend(Scalar::<4>, TileKernels::portable()),
            }
        };
        Some(backend)
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Scalar => "scalar",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Neon => "neon",
            Self::Avx512Vnni => "avx512_vnni",
            Self::Avx512Bf16 => "avx512_bf16",
            Self::NeonDot => "neon_dot",
        })
    }
}
