//! The two E4M3 formats and their scales, as the reference computes them.

use crate::DType;

/// Values of a row that share one scale.
pub const GROUP: usize = 128;
/// The floor under a group's largest magnitude, so that a group of zeros has a usable scale.
pub const MIN_AMAX: f32 = 1e-4;

/// An 8-bit float with four exponent and three mantissa bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Bias 7, maximum 448, NaN at 0x7f and 0xff.
    Fn,
    /// Bias 8, maximum 240, NaN at 0x80, no −0.
    Fnuz,
}

impl Format {
    /// The format of an element type, if it is FP8.
    pub fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F8E4M3Fn => Some(Self::Fn),
            DType::F8E4M3Fnuz => Some(Self::Fnuz),
            _ => None,
        }
    }

    /// What a group's largest magnitude is scaled to.
    pub const fn target(self) -> f32 {
        match self {
            Self::Fn => 448.0,
            Self::Fnuz => 224.0,
        }
    }

    /// The exponent's bias.
    pub const fn bias(self) -> u32 {
        match self {
            Self::Fn => 7,
            Self::Fnuz => 8,
        }
    }

    /// The code that every NaN becomes.
    pub const fn nan(self) -> u8 {
        self.largest() + 1
    }

    /// The code of the largest finite value.
    pub const fn largest(self) -> u8 {
        match self {
            Self::Fn => 0x7e,
            Self::Fnuz => 0x7f,
        }
    }

    /// The value of a code.
    pub const fn decode(self, code: u8) -> f32 {
        if code == self.nan() || (matches!(self, Self::Fn) && code == 0xff) {
            return f32::NAN;
        }
        let (exponent, mantissa) = ((code >> 3) & 0xf, (code & 7) as u32);
        let units = if exponent == 0 { mantissa } else { (8 + mantissa) << (exponent - 1) };
        let magnitude = units as f32 / (4 << self.bias()) as f32;
        if code & 0x80 == 0 { magnitude } else { -magnitude }
    }

    /// The nearest code, ties to even, saturating.
    pub fn encode(self, x: f32) -> u8 {
        if x.is_nan() {
            return self.nan();
        }
        // Bisect for the first code whose midpoint with the next does not round up.
        let (mut low, mut high) = (0, self.largest());
        while low < high {
            let code = low + (high - low) / 2;
            let midpoint = (self.decode(code) + self.decode(code + 1)) / 2.0;
            if x.abs() > midpoint || (x.abs() == midpoint && code % 2 == 1) {
                low = code + 1;
            } else {
                high = code;
            }
        }
        let signed = x.is_sign_negative() && (low != 0 || self == Self::Fn);
        if signed { low | 0x80 } else { low }
    }

    /// The scale of a group of values, of which the non-finite ones do not count.
    pub fn scale(self, values: &[f32]) -> f32 {
        let finite = values.iter().filter(|x| x.is_finite());
        finite.fold(MIN_AMAX, |amax, x| amax.max(x.abs())) / self.target()
    }
}

/// The biased exponent of the smallest power of two that is at least `scale`.
pub fn ue8m0(scale: f32) -> u8 {
    scale.to_bits().div_ceil(1 << 23) as u8
}

/// The power of two that a biased exponent stands for.
pub fn from_ue8m0(exponent: u8) -> f32 {
    f32::from_bits(u32::from(exponent) << 23)
}
