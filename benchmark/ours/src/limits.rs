//! The host's limits, as contenders.

use std::ops::Range;
use std::time::Duration;

use benchmark_contender::{Request, Result, Work};
use moeity_workloads::limits::{self, MultiplyAdds};

/// A function that does one pass, and returns its time.
struct Limit<F>(F);

impl<F: FnMut() -> Duration> Work for Limit<F> {
    fn time(&mut self, passes: Range<usize>) -> Result<Duration> {
        Ok(passes.map(|_| self.0()).sum())
    }
}

pub fn memcpy(request: &Request) -> Result<Box<dyn Work>> {
    let (source, mut target) = (request.tensor("source")?, request.tensor("target")?);
    let threads = request.number("threads")?;
    // SAFETY: this is the only handle to the target.
    let copy = move || limits::copy(threads, source.bytes(), unsafe { target.bytes_mut() });
    Ok(Box::new(Limit(copy)))
}

pub fn read(request: &Request) -> Result<Box<dyn Work>> {
    let (memory, threads) = (request.tensor("memory")?, request.number("threads")?);
    let read = match request.number("streams")? {
        1 => limits::read::<1>,
        2 => limits::read::<2>,
        4 => limits::read::<4>,
        8 => limits::read::<8>,
        streams => return Err(format!("reading has no loop of {streams} streams").into()),
    };
    Ok(Box::new(Limit(move || read(threads, memory.bytes()))))
}

pub fn fma(request: &Request) -> Result<Box<dyn Work>> {
    let (count, threads) = (request.number("count")?, request.number("threads")?);
    let widest = MultiplyAdds::widest()
        .ok_or("this CPU has no fused multiply-add whose peak is known here")?;
    Ok(Box::new(Limit(move || widest.time(threads, count))))
}
