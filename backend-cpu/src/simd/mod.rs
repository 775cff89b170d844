//! The little that differs between instruction sets. The rest is plain code that the compiler
//! vectorises within [`Simd::run`].

#[cfg(target_arch = "aarch64")]
pub mod arm;
mod keys;
mod portable;
#[cfg(target_arch = "x86_64")]
pub mod x86;

pub use keys::Keys;
use moeity_core::math::fold;
pub use portable::Scalar;

/// The most lanes that a vector has.
pub const MAX_LANES: usize = 16;
/// Bytes in a cache line.
pub const LINE: usize = 64;

/// Goes in a loop whose body is whole vectors already. Otherwise the compiler vectorises across the
/// iterations, with gathers.
#[inline(always)]
pub fn one_at_a_time() {
    std::hint::black_box(());
}

/// The nearest bf16, in the upper half.
#[inline(always)]
fn to_bf16(value: f32) -> u32 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    std::hint::select_unpredictable(value.is_nan(), 0x7fc0_0000, rounded)
}

/// Proof that the machine has an instruction set.
///
/// An unsafe method takes a pointer to as many elements as it names, [`Self::LANES`] if it names
/// none, with no alignment beyond the element's.
pub trait Simd: Copy + Send + Sync + 'static {
    /// Floats in a vector: a divisor of [`MAX_LANES`].
    const LANES: usize;
    /// The weight rows and input rows whose products fit in the registers.
    const TILE: (usize, usize);
    /// The input rows whose products with six weight rows fit there, a vector of sums at a time.
    const PANEL_TILE: usize;
    type Vector: Copy;
    type Keys: Keys;

    /// Runs `work` compiled for this set. Only what is inlined into it is.
    fn run<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat(self, x: f32) -> Self::Vector;
    /// `a · b + c`, rounded once.
    fn fused(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    fn keys(self, lanes: [i32; 8]) -> Self::Keys;

    /// The [`fold`] of each of up to eight sets of sums.
    #[inline(always)]
    fn fold_each<const N: usize>(self, sums: &[[f32; MAX_LANES]; N]) -> [f32; N] {
        sums.map(fold)
    }

    unsafe fn load_bf16(self, from: *const u16) -> Self::Vector;
    unsafe fn load_f16(self, from: *const u16) -> Self::Vector;
    /// The first of each of `LANES` pairs of bf16, or the second.
    unsafe fn load_of_pairs(self, from: *const u16, second: bool) -> Self::Vector;
    unsafe fn store_f16(self, to: *mut u16, x: Self::Vector);

    #[inline(always)]
    unsafe fn load_f32(self, from: *const f32) -> Self::Vector {
        // SAFETY: the caller's promise; a vector is just its floats.
        unsafe { from.cast::<Self::Vector>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store_f32(self, to: *mut f32, x: Self::Vector) {
        // SAFETY: as in `load_f32`.
        unsafe { to.cast::<Self::Vector>().write_unaligned(x) }
    }

    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut u16, x: Self::Vector) {
        let mut values = [0.0; MAX_LANES];
        // SAFETY: `values` holds any vector, and the caller vouches for `to`.
        unsafe {
            self.store_f32(values.as_mut_ptr(), x);
            for (lane, &value) in values[..Self::LANES].iter().enumerate() {
                to.add(lane).write((to_bf16(value) >> 16) as u16);
            }
        }
    }

    /// Undoes [`Self::load_of_pairs`], with rounding.
    #[inline(always)]
    unsafe fn store_pairs(self, to: *mut u16, pairs: [Self::Vector; 2]) {
        let (mut first, mut second) = ([0.0; MAX_LANES], [0.0; MAX_LANES]);
        // SAFETY: each array holds any vector, and the caller vouches for `to`.
        unsafe {
            self.store_f32(first.as_mut_ptr(), pairs[0]);
            self.store_f32(second.as_mut_ptr(), pairs[1]);
            for lane in 0..Self::LANES {
                let (first, second) = (to_bf16(first[lane]), to_bf16(second[lane]));
                let (low, high) =
                    if cfg!(target_endian = "big") { (second, first) } else { (first, second) };
                to.cast::<u32>().add(lane).write_unaligned(low >> 16 | high & !0xffff);
            }
        }
    }

    /// Copies a [`LINE`] to an address aligned to it, past the caches if the machine can. Nothing
    /// may touch that line, nor may the thread publish it, before [`Self::end_streaming`].
    #[inline(always)]
    unsafe fn stream_line(self, from: *const u8, to: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { from.copy_to_nonoverlapping(to, LINE) }
    }

    #[inline(always)]
    fn end_streaming(self) {}

    /// Hints that a line, at any address, will be read soon.
    #[inline(always)]
    fn prefetch(self, _line: *const u8) {}

    /// Like [`Self::prefetch`], but all the way into the first-level cache.
    #[inline(always)]
    fn prefetch_near(self, line: *const u8) {
        self.prefetch(line);
    }
}
