//! What the machine allows, with its widest instructions. None of this calls moeity.

use std::hint::black_box;
use std::ops::Range;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use benchmark_contender::{Request, Result, Work, clock};

struct Limit<F>(F);

impl<F: FnMut()> Work for Limit<F> {
    fn time(&mut self, passes: Range<usize>) -> Result<Duration> {
        clock(passes, |_| {
            self.0();
            Ok(())
        })
    }
}

/// Threads take parts as they get free, so that a slow one does not flatter the contenders.
fn share<T>(threads: usize, parts: impl Iterator<Item = T> + Send, work: impl Fn(T) + Sync) {
    let parts = Mutex::new(parts);
    let help = || std::iter::from_fn(|| parts.lock().ok()?.next()).for_each(&work);
    thread::scope(|scope| {
        for _ in 1..threads {
            scope.spawn(help);
        }
        help();
    });
}

/// One `memcpy` a thread, since the C library streams only large copies past the cache.
pub fn memcpy(request: &Request) -> Result<Box<dyn Work>> {
    let (source, mut target) = (request.tensor("source")?, request.tensor("target")?);
    let threads = request.number("threads")?;
    let len = source.bytes().len().div_ceil(threads).next_multiple_of(4096);
    Ok(Box::new(Limit(move || {
        // SAFETY: this is the only handle to the target.
        let parts = source.bytes().chunks(len).zip(unsafe { target.bytes_mut() }.chunks_mut(len));
        share(threads, parts, |(from, to)| to.copy_from_slice(from));
    })))
}

/// Reads `memory` once, each thread from several places at a time.
pub fn read(request: &Request) -> Result<Box<dyn Work>> {
    let (memory, threads) = (request.tensor("memory")?, request.number("threads")?);
    let read = match request.number("streams")? {
        1 => read_widely::<1>,
        2 => read_widely::<2>,
        4 => read_widely::<4>,
        8 => read_widely::<8>,
        streams => return Err(format!("reading has no loop of {streams} streams").into()),
    };
    // Not a power of two, which would put all streams in one set of the cache.
    const PART: usize = 8 * 64 * 16_411;
    Ok(Box::new(Limit(move || share(threads, memory.bytes().chunks(PART), read))))
}

fn read_widely<const STREAMS: usize>(memory: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f")]
        fn avx512<const STREAMS: usize>(memory: &[u8]) {
            read_lines::<STREAMS>(memory);
        }
        #[target_feature(enable = "avx2")]
        fn avx2<const STREAMS: usize>(memory: &[u8]) {
            read_lines::<STREAMS>(memory);
        }
        if is_x86_feature_detected!("avx512f") {
            // SAFETY: the CPU has it.
            return unsafe { avx512::<STREAMS>(memory) };
        } else if is_x86_feature_detected!("avx2") {
            // SAFETY: the CPU has it.
            return unsafe { avx2::<STREAMS>(memory) };
        }
    }
    read_lines::<STREAMS>(memory);
}

#[inline(always)]
fn read_lines<const STREAMS: usize>(memory: &[u8]) {
    let lines = memory.as_chunks::<64>().0;
    let (len, mut seen) = (lines.len() / STREAMS, [0; 64]);
    let streams: [_; STREAMS] = std::array::from_fn(|index| &lines[index * len..][..len]);
    for line in 0..len {
        for lines in streams {
            seen.iter_mut().zip(&lines[line]).for_each(|(seen, byte)| *seen ^= byte);
        }
    }
    black_box(seen);
}

/// Does `count` fused multiply-adds of f32, in registers.
pub fn fma(request: &Request) -> Result<Box<dyn Work>> {
    const PARTS: usize = 256;
    let (count, threads) = (request.number("count")?, request.number("threads")?);
    let run = widest_fma().ok_or("this CPU has no fused multiply-add whose peak is known here")?;
    Ok(Box::new(Limit(move || share(threads, 0..PARTS, |_| run(count / PARTS)))))
}

/// A function that does so many multiply-adds, in enough chains to fill every pipe.
macro_rules! chains {
    ($features:literal, $chains:literal, $lanes:literal, $splat:ident, $step:expr) => {{
        #[target_feature(enable = $features)]
        fn run(count: usize) {
            let (a, b) = black_box(($splat(0.5), $splat(1e-9)));
            let mut sums = black_box([a; $chains]);
            for _ in 0..count / ($chains * $lanes) {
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
