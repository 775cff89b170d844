//! What the machine allows: the plainest way to do the same work, on as many threads as we use.

use moeity::DType::U8;
use moeity_workloads::limits::{self, MultiplyAdds};

use super::Bench;
use super::timing::{Limit, Repeats};
use crate::failure::Result;

fn threads(bench: Bench<'_>) -> usize {
    bench.stream.backend().info().processors
}

/// `memcpy`, or a device's own copy, between two buffers of `bytes` bytes.
pub fn copy<'a>(bench: Bench<'a>, name: &'static str, bytes: usize) -> Result<Limit<'a>> {
    let filled = |seed| bench.random(seed, bytes.div_ceil(2), 1.0);
    let (from, mut to) = (filled(1)?, filled(2)?);
    if !bench.is_host() {
        let work = move || bench.stream.copy(from.view(U8, 1, bytes)?, to.view_mut(U8, 1, bytes)?);
        // SAFETY: the closure owns both buffers.
        let sample = unsafe { bench.sampler(Repeats { host: 1, device: 16 }, work) }?;
        return Ok(Limit { name, sample });
    }
    let sample = move || {
        let (from, mut to) = (from.view(U8, 1, bytes)?, to.view_mut(U8, 1, bytes)?);
        Ok(limits::copy(threads(bench), from.host_row(0)?, to.host_row_mut(0)?))
    };
    Ok(Limit { name, sample: Box::new(sample) })
}

/// Reading host memory once.
pub fn read<'a>(bench: Bench<'a>, name: &'static str, memory: &'a [u8]) -> Limit<'a> {
    Limit { name, sample: Box::new(move || Ok(limits::read::<4>(threads(bench), memory))) }
}

/// `count` f32 multiply-adds on the host, if it has SIMD.
pub fn arithmetic(bench: Bench<'_>, count: usize) -> Option<Limit<'static>> {
    let (widest, threads) = (MultiplyAdds::widest().filter(|_| bench.is_host())?, threads(bench));
    let sample = move || Ok(widest.time(threads, count));
    Some(Limit { name: "its multiply-adds at the peak rate", sample: Box::new(sample) })
}
