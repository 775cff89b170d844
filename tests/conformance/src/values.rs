//! Seeded contents, from the ordinary to the hostile.

use fastrand::Rng;
use moeity_core::{DType, Shape};

use crate::tensor::Tensor;

/// What a matrix of floats holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Values {
    /// Bell-shaped, with a deviation near 1.
    Normal,
    /// Few distinct values, both zeros among them.
    Ties,
    /// Values that differ only in their last bits, and a few that are clearly larger.
    NearTies,
    /// Up to ±130, where scores saturate and exponentials become subnormal.
    Wide,
    /// Each row has its own magnitude, from subnormal to nearly overflowing.
    Scaled,
    /// Normal, with special values strewn in and some rows of nothing else.
    Hostile,
    /// Any bit pattern.
    Bits,
}

const SPECIAL: [f32; 16] = [
    f32::NAN,
    -f32::NAN,
    f32::INFINITY,
    f32::NEG_INFINITY,
    0.0,
    -0.0,
    f32::MAX,
    f32::MIN,
    f32::MIN_POSITIVE,
    1e-45,
    -1e-40,
    6e-8,
    65_504.0,
    20.0,
    -104.0,
    3e38,
];

pub fn normal(rng: &mut Rng) -> f32 {
    let bits = rng.u64(..);
    let sum: f32 = [0, 21, 42].map(|shift| (bits >> shift & 0x1f_ffff) as f32).iter().sum();
    sum / (1 << 20) as f32 - 3.0
}

impl Values {
    pub const ALL: &[Self] = &[
        Self::Normal,
        Self::Ties,
        Self::NearTies,
        Self::Wide,
        Self::Scaled,
        Self::Hostile,
        Self::Bits,
    ];

    pub fn tensor(self, rng: &mut Rng, shape: Shape) -> Tensor {
        if self == Self::Bits || !FLOATS.contains(&shape.0) {
            let mut tensor = Tensor::filled(shape, 0);
            rng.fill(&mut tensor.bytes);
            return tensor;
        }
        let special = |rng: &mut Rng| SPECIAL[rng.usize(..SPECIAL.len())];
        let exponents = if shape.0 == DType::F16 { -24..15 } else { -145..127 };
        let (mut magnitude, mut whole_row, mut sign) = (1.0, None, 1.0);
        Tensor::from_floats(shape, |_, col| {
            if col == 0 {
                magnitude = 2_f64.powi(rng.i32(exponents.clone())) as f32;
                sign = -sign;
                whole_row = (rng.u8(..8) == 0).then(|| special(rng));
            }
            match self {
                Self::Ties => [-1.0, -0.0, 0.0, 0.0, 0.5, 2.0][rng.usize(..6)],
                Self::NearTies if rng.u8(..64) == 0 => normal(rng).abs(),
                Self::NearTies => {
                    f32::from_bits(0.25_f32.to_bits() + rng.u32(..300)).copysign(sign)
                }
                Self::Wide => 260.0 * rng.f32() - 130.0,
                Self::Scaled => magnitude * normal(rng),
                Self::Hostile if rng.u8(..16) == 0 => special(rng),
                Self::Hostile => whole_row.unwrap_or_else(|| normal(rng)),
                _ => normal(rng),
            }
        })
    }
}

pub const FLOATS: &[DType] = &[DType::F32, DType::BF16, DType::F16];
pub const IDS: &[DType] = &[DType::I32, DType::U32, DType::I64];
pub const WORDS: &[DType] = &[DType::I32, DType::U32];
pub const FP8: &[DType] = &[DType::F8E4M3Fn, DType::F8E4M3Fnuz];

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// Which indices are not in range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holes {
    None,
    /// Some are −1, which is no fault.
    Skipped,
    /// Some are −1, and some are faults.
    Faulty,
    /// About one in the whole matrix is a fault, so that no other can cover for it.
    RareFault,
}

impl Holes {
    pub const ALL: &[Self] = &[Self::None, Self::Skipped, Self::Faulty, Self::RareFault];

    /// Indices below `len` from `valid`, with holes.
    pub fn tensor(
        self,
        rng: &mut Rng,
        shape: Shape,
        len: usize,
        mut valid: impl FnMut(&mut Rng) -> usize,
    ) -> Tensor {
        let elements = shape.1 * shape.2;
        Tensor::from_integers(shape, |_, _| match (self, rng.u8(..8)) {
            (Self::Skipped | Self::Faulty, 0) => -1,
            (Self::Faulty, 1) => out_of_range(rng, shape.0, len),
            (Self::RareFault, _) if rng.usize(..elements) == 0 => out_of_range(rng, shape.0, len),
            _ if len == 0 => -1,
            _ => valid(rng) as i64,
        })
    }
}

fn out_of_range(rng: &mut Rng, dtype: DType, len: usize) -> i64 {
    let len = len as i64;
    let narrow = [len, len + 1, -2, len + 65_536, i32::MAX.into(), i32::MIN.into()];
    // Each of these is in range, or −1, once it has lost its high word.
    let wide = [1 << 32, (1 << 32) - 1, -(1 << 32), i64::MAX, i64::MIN];
    if dtype == DType::I64 && rng.bool() { pick(rng, &wide) } else { pick(rng, &narrow) }
}

/// How assignments spread over the experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skew {
    Uniform,
    /// Half go to three experts.
    Hot,
    /// All go to one.
    Single,
}

impl Skew {
    pub const ALL: &[Self] = &[Self::Uniform, Self::Hot, Self::Single];

    /// Ids below `experts`, which may repeat within a token.
    pub fn ids(self, rng: &mut Rng, shape: Shape, experts: usize, holes: Holes) -> Tensor {
        let hot = [rng.usize(..experts), rng.usize(..experts), experts - 1];
        holes.tensor(rng, shape, experts, |rng| match self {
            Self::Single => hot[0],
            Self::Hot if rng.bool() => pick(rng, &hot),
            _ => rng.usize(..experts),
        })
    }
}

/// `0..len` in a random order.
pub fn shuffled(rng: &mut Rng, len: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..len).collect();
    rng.shuffle(&mut order);
    order
}

/// An expert map that holds `local` of `experts`. With holes, local ids repeat too.
pub fn expert_map(rng: &mut Rng, experts: usize, local: usize, holes: Holes) -> Tensor {
    let shape = (pick(rng, IDS), 1, experts);
    if holes != Holes::None {
        return holes.tensor(rng, shape, local, |rng| rng.usize(..local));
    }
    let order = shuffled(rng, experts);
    Tensor::from_integers(shape, |_, i| if order[i] < local { order[i] as i64 } else { -1 })
}
