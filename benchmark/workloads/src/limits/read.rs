//! Reading memory.

use std::hint::black_box;
use std::time::Duration;

use super::on_threads;

/// Reads `memory` once. A core needs several `STREAMS` at a time to keep the memory busy.
pub fn read<const STREAMS: usize>(threads: usize, memory: &[u8]) -> Duration {
    // Not a power of two, which would put all streams in one set of the cache.
    const PART: usize = 8 * 64 * 16_411;
    on_threads(threads, memory.chunks(PART), read_widely::<STREAMS>)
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
