//! Which element of which lane is which entry of a matrix, as the vendors define their instructions.
//!
//! Nothing here comes from the kernels' `arch/fragments.h`, so a mistake there gives wrong sums.

use moeity_kernels::{Target, Vendor};

use crate::Lanes;

/// An instruction that computes `D = A B + C` on 16-bit values, where A is 16 x 16.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u32)]
pub enum MatrixCores {
    /// `mma.sync.m16n8k16`.
    Nvidia,
    /// MFMA's 16x16x16, on 64 lanes.
    Gfx9,
    /// WMMA's 16x16x16, with both operands in each half of the wave.
    Gfx11,
    /// WMMA's 16x16x16.
    Gfx12,
}

impl MatrixCores {
    /// Every kind.
    pub const ALL: &[Self] = &[Self::Nvidia, Self::Gfx9, Self::Gfx11, Self::Gfx12];

    /// Those of a target. One that has none gets the nearest with its vendor and lanes.
    pub fn of(target: Target) -> Self {
        match (target.vendor(), target.version().0) {
            (Vendor::Nvidia, _) => Self::Nvidia,
            (Vendor::Amd, ..=9) => Self::Gfx9,
            (Vendor::Amd, 10 | 11) => Self::Gfx11,
            (Vendor::Amd, _) => Self::Gfx12,
        }
    }

    /// The target that a simulator with these cores reports.
    pub fn target(self) -> Target {
        let name = match self {
            Self::Nvidia => "sm_90",
            Self::Gfx9 => "gfx942",
            Self::Gfx11 => "gfx1100",
            Self::Gfx12 => "gfx1201",
        };
        name.parse().expect("all are names of targets")
    }

    /// The threads that execute one instruction together.
    #[inline]
    pub const fn lanes(self) -> Lanes {
        if matches!(self, Self::Gfx9) { Lanes::SixtyFour } else { Lanes::ThirtyTwo }
    }

    /// The elements that a lane holds of A, of B and of D.
    #[inline]
    pub const fn elements(self) -> [usize; 3] {
        match self {
            Self::Nvidia => [8, 4, 4],
            Self::Gfx9 => [4, 4, 4],
            Self::Gfx11 => [16, 16, 8],
            Self::Gfx12 => [8, 8, 8],
        }
    }

    /// The row and the k of a lane's element of A.
    #[inline]
    pub const fn a(self, lane: usize, element: usize) -> (usize, usize) {
        let (l, e) = (lane, element);
        match self {
            Self::Nvidia => (l / 4 + e / 2 % 2 * 8, l % 4 * 2 + e % 2 + e / 4 * 8),
            Self::Gfx9 => (l % 16, l / 16 * 4 + e),
            Self::Gfx11 => (l % 16, e),
            Self::Gfx12 => (l % 16, e / 4 * 8 + l / 16 * 4 + e % 4),
        }
    }

    /// The column and the k of a lane's element of B.
    #[inline]
    pub const fn b(self, lane: usize, element: usize) -> (usize, usize) {
        match self {
            Self::Nvidia => (lane / 4, lane % 4 * 2 + element % 2 + element / 2 * 8),
            _ => self.a(lane, element),
        }
    }

    /// The row and the column of a lane's element of C and D.
    #[inline]
    pub const fn d(self, lane: usize, element: usize) -> (usize, usize) {
        let (l, e) = (lane, element);
        match self {
            Self::Nvidia => (l / 4 + e / 2 * 8, l % 4 * 2 + e % 2),
            Self::Gfx9 => (l / 16 * 4 + e, l % 16),
            Self::Gfx11 => (e * 2 + l / 16, l % 16),
            Self::Gfx12 => (l / 16 * 8 + e, l % 16),
        }
    }
}

/// For a register that NVIDIA's `ldmatrix` fills in `lane`: the lane that names the row which it
/// comes from, and which 32-bit word of that row it is.
#[inline]
pub const fn ldmatrix_source(lane: usize, register: usize) -> (usize, usize) {
    (register * 8 + lane / 4, lane % 4)
}
