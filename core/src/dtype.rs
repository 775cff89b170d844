use std::fmt;

use half::{bf16, f16};

/// The type of a view's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    BF16,
    /// Signed 32-bit integers.
    I32,
    /// Unsigned 32-bit integers. `u32::MAX` stands for −1.
    U32,
    /// Signed 64-bit integers.
    I64,
    /// Bytes: masks, scratch, packed FP4.
    U8,
    /// FP8 with a maximum of 448, as on NVIDIA, gfx950 and gfx12.
    F8E4M3Fn,
    /// FP8 with a maximum of 240 and no −0, as on gfx942.
    F8E4M3Fnuz,
}

impl DType {
    pub(crate) const FLOATS: &[Self] = &[Self::F32, Self::F16, Self::BF16];
    pub(crate) const IDS: &[Self] = &[Self::I32, Self::U32, Self::I64];
    pub(crate) const WORDS: &[Self] = &[Self::I32, Self::U32];
    pub(crate) const FP8: &[Self] = &[Self::F8E4M3Fn, Self::F8E4M3Fnuz];

    /// Bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::U8 | Self::F8E4M3Fn | Self::F8E4M3Fnuz => 1,
            Self::F16 | Self::BF16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::I64 => 8,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::I32 => "i32",
            Self::U32 => "u32",
            Self::I64 => "i64",
            Self::U8 => "u8",
            Self::F8E4M3Fn => "e4m3fn",
            Self::F8E4M3Fnuz => "e4m3fnuz",
        })
    }
}

/// A Rust type that a view can hold. No other crate can implement it.
pub trait Element: Copy + Send + Sync + sealed::Sealed {
    /// The matching element type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed: bytemuck::Pod {}
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(f32 => F32, f16 => F16, bf16 => BF16, i32 => I32, u32 => U32, i64 => I64, u8 => U8);
