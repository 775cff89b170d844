//! Eight integers, which is what the sorting networks of routing work on.

use std::array::from_fn;

pub trait Keys: Copy {
    fn lanes(self) -> [i32; 8];
    fn min(self, other: Self) -> Self;
    fn max(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    /// −1 in the lanes that are greater than `other`'s, and 0 in the rest.
    fn above(self, other: Self) -> Self;
    /// A bit for each negative lane.
    fn signs(self) -> u8;
    /// The even lanes and the odd ones. Each half has two of `self`'s, then two of `other`'s.
    fn unzip(self, other: Self) -> [Self; 2];
    /// The lower halves of both, and the upper ones.
    fn halves(self, other: Self) -> [Self; 2];
}

impl Keys for [i32; 8] {
    #[inline(always)]
    fn lanes(self) -> [i32; 8] {
        self
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        from_fn(|i| self[i].min(other[i]))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        from_fn(|i| self[i].max(other[i]))
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        from_fn(|i| self[i] | other[i])
    }

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        from_fn(|i| self[i].wrapping_sub(other[i]))
    }

    #[inline(always)]
    fn above(self, other: Self) -> Self {
        from_fn(|i| -i32::from(self[i] > other[i]))
    }

    #[inline(always)]
    fn signs(self) -> u8 {
        self.iter().rfold(0, |bits, &lane| bits << 1 | u8::from(lane < 0))
    }

    #[inline(always)]
    fn unzip(self, other: Self) -> [Self; 2] {
        from_fn(|odd| from_fn(|i| [self, other][i / 2 % 2][i / 4 * 4 + i % 2 * 2 + odd]))
    }

    #[inline(always)]
    fn halves(self, other: Self) -> [Self; 2] {
        from_fn(|upper| from_fn(|i| [self, other][i / 4][4 * upper + i % 4]))
    }
}
