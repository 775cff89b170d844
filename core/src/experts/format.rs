//! The formats in which a matrix of weights can be stored. `docs/experts.md` has their layouts.

use std::fmt;

use crate::DType;

/// What is known of a format without decoding it.
struct Row {
    name: &'static str,
    /// A row is whole blocks of so many values, whose codes take so many bytes.
    block: (usize, usize),
    gguf_type: Option<u32>,
    /// Whether its codes stand for small integers, which a scale multiplies.
    is_integer: bool,
}

macro_rules! formats {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $block:expr, $gguf:expr, $integer:literal;)*) => {
        /// How a [`Weight`](crate::Weight) is stored. It prints in lower case, such as `fp8` or `q4_k`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum WeightFormat {
            $($(#[$doc])* $variant,)*
        }

        impl WeightFormat {
            /// For tests: every format.
            #[doc(hidden)]
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            const fn row(self) -> Row {
                match self {
                    $(Self::$variant => {
                        Row { name: $name, block: $block, gguf_type: $gguf, is_integer: $integer }
                    })*
                }
            }
        }
    };
}

formats! {
    /// IEEE single precision.
    F32 = "f32", (1, 4), Some(0), false;
    /// IEEE half precision.
    F16 = "f16", (1, 2), Some(1), false;
    /// bfloat16.
    BF16 = "bf16", (1, 2), Some(30), false;
    /// E4M3, with a scale for each block, each row or the whole matrix.
    Fp8 = "fp8", (1, 1), None, false;
    /// E2M1 with a power of two for each 32 values, as safetensors checkpoints have it.
    Mxfp4 = "mxfp4", (32, 16), None, true;
    /// E2M1 with an E4M3 scale for each 16 values, and a global scale.
    Nvfp4 = "nvfp4", (16, 8), None, true;
    /// compressed-tensors' 4-bit integers, with a scale and perhaps a zero point for each group.
    Int4 = "int4", (8, 4), None, true;
    /// GGUF's Q4_0.
    Q4_0 = "q4_0", (32, 18), Some(2), true;
    /// GGUF's Q8_0.
    Q8_0 = "q8_0", (32, 34), Some(8), true;
    /// GGUF's Q4_K.
    Q4K = "q4_k", (256, 144), Some(12), true;
    /// GGUF's Q5_K.
    Q5K = "q5_k", (256, 176), Some(13), true;
    /// GGUF's Q6_K.
    Q6K = "q6_k", (256, 210), Some(14), true;
    /// GGUF's IQ4_NL.
    Iq4Nl = "iq4_nl", (32, 18), Some(20), true;
    /// GGUF's IQ4_XS.
    Iq4Xs = "iq4_xs", (256, 136), Some(23), true;
    /// GGUF's MXFP4, whose blocks hold their own scales.
    GgufMxfp4 = "gguf_mxfp4", (32, 17), Some(39), true;
}

/// Twice the value of each E2M1 code, which makes them integers.
pub const DOUBLED_E2M1: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
/// The value of each code of IQ4_NL and IQ4_XS.
pub const IQ4_VALUES: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

impl WeightFormat {
    /// The format that has this number in ggml and in GGUF files, if it can be run.
    pub fn from_gguf_type(number: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|format| format.row().gguf_type == Some(number))
    }

    /// The values in a block. A row is a whole number of blocks.
    pub const fn block_values(self) -> usize {
        self.row().block.0
    }

    /// The bytes of a block, without any scales that are stored apart.
    pub const fn block_bytes(self) -> usize {
        self.row().block.1
    }

    /// For backends: whether [`Precision::Int8`](crate::Precision::Int8) applies to it.
    #[doc(hidden)]
    pub const fn takes_int8(self) -> bool {
        self.row().is_integer
    }

    /// For backends: the element type, unless the format is quantised.
    #[doc(hidden)]
    pub const fn float_type(self) -> Option<DType> {
        match self {
            Self::F32 => Some(DType::F32),
            Self::F16 => Some(DType::F16),
            Self::BF16 => Some(DType::BF16),
            _ => None,
        }
    }

    pub(super) fn is_in_gguf(self) -> bool {
        self.row().gguf_type.is_some()
    }
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.row().name)
    }
}
