//! From a device's ticks to the host's clock, and from that to the time of day.

use std::sync::LazyLock;
use std::time::{SystemTime, UNIX_EPOCH};

use moeity_core::timeline::{MarkKind, Timeline, host_ticks};
use moeity_core::{Backend, Error, Result, Stream};

/// The tightest of these many round trips is kept.
const PROBES: usize = 8;

/// Nanoseconds since 1970 at `host` ticks. The time of day is read once, so that it never jumps.
pub(crate) fn unix_ns(host: u64) -> u64 {
    static ORIGIN: LazyLock<u64> = LazyLock::new(|| {
        let read = |_| {
            let (before, now, after) = (host_ticks(), SystemTime::now(), host_ticks());
            let now = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
            (after - before, now.saturating_sub(before.midpoint(after)))
        };
        (0..PROBES).map(read).min().unwrap_or_default().1
    });
    ORIGIN.saturating_add(host)
}

/// A moment on both clocks.
#[derive(Clone, Copy, Debug, Default)]
struct Reading {
    ticks: u64,
    host: u64,
    error_ns: u64,
}

/// Reads a device's clock on a stream of its own, so that the engine's is never waited for.
#[derive(Debug)]
pub(crate) struct Calibrator {
    stream: Stream,
    timeline: Timeline,
    earlier: Reading,
    latest: Reading,
    /// The largest step that divides every difference seen.
    granule: u64,
}

impl Calibrator {
    pub fn new(backend: &Backend) -> Result<Self> {
        let stream = backend.stream()?;
        let timeline = Timeline::new(&stream, 2, true)?;
        let (earlier, latest) = Default::default();
        let mut calibrator = Self { stream, timeline, earlier, latest, granule: 0 };
        calibrator.latest = calibrator.read()?;
        Ok(calibrator)
    }

    /// The line through the last reading and a new one, which is right for the marks between them.
    pub fn advance(&mut self) -> Result<Conversion> {
        let reading = self.read()?;
        self.earlier = std::mem::replace(&mut self.latest, reading);
        let rate = self.timeline.ticks_per_second();
        Ok(Conversion::through(self.earlier, self.latest, rate, self.granule))
    }

    fn read(&mut self) -> Result<Reading> {
        let mut best: Option<Reading> = None;
        for _ in 0..PROBES {
            let before = host_ticks();
            for kind in [MarkKind::OpenStep, MarkKind::CloseStep] {
                self.timeline.mark(&self.stream, kind, [0; 4], None)?;
            }
            self.stream.synchronize()?;
            let after = host_ticks();
            let [first, second] = self.timeline.ring().take().0[..] else { continue };
            self.granule = gcd(self.granule, second.ticks.abs_diff(first.ticks));
            let (ticks, error_ns) = (first.ticks.midpoint(second.ticks), (after - before) / 2);
            if best.is_none_or(|best| error_ns < best.error_ns) {
                best = Some(Reading { ticks, host: before.midpoint(after), error_ns });
            }
        }
        best.ok_or_else(|| Error::invalid("backend", "does not show its clock to the host"))
    }
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// A line from ticks to the host's clock.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Conversion {
    anchor: Reading,
    ns_per_tick: f64,
    pub error_ns: u64,
    pub resolution_ns: u64,
}

impl Conversion {
    /// For marks that have the host's clock already.
    pub const HOST: Self = Self {
        anchor: Reading { ticks: 0, host: 0, error_ns: 0 },
        ns_per_tick: 1.0,
        error_ns: 0,
        resolution_ns: 1,
    };

    fn through(from: Reading, to: Reading, ticks_per_second: u64, granule: u64) -> Self {
        let nominal = 1e9 / ticks_per_second.max(1) as f64;
        let (ticks, ns) =
            (to.ticks.saturating_sub(from.ticks) as f64, (to.host - from.host) as f64);
        // Over a short time the readings' errors would bend the rate by more than any drift.
        let (drift, errors) = ((ticks * nominal - ns).abs(), from.error_ns + to.error_ns);
        let (ns_per_tick, error_ns) = match drift > errors as f64 && ticks > 0.0 {
            true => (ns / ticks, from.error_ns.max(to.error_ns)),
            false => (nominal, to.error_ns.max(from.error_ns + drift as u64)),
        };
        let resolution_ns = (granule.max(1) as f64 * ns_per_tick).round().max(1.0) as u64;
        Self { anchor: to, ns_per_tick, error_ns: error_ns + resolution_ns, resolution_ns }
    }

    pub fn unix_ns(&self, ticks: u64) -> u64 {
        let since = ticks.wrapping_sub(self.anchor.ticks) as i64 as f64 * self.ns_per_tick;
        unix_ns(self.anchor.host).saturating_add_signed(since.round() as i64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(ticks: u64, host: u64) -> Reading {
        Reading { ticks, host, error_ns: 5_000 }
    }

    #[test]
    fn a_short_window_keeps_the_nominal_rate() {
        let line = Conversion::through(reading(0, 0), reading(100_000, 1_004_000), 100_000_000, 4);
        assert_eq!(line.unix_ns(60_000) - line.unix_ns(10_000), 500_000);
        assert_eq!((line.resolution_ns, line.error_ns), (40, 9_040));
    }

    #[test]
    fn a_long_window_follows_the_drift() {
        let end = reading(100_000_000_000, 100_002_000_000);
        let line = Conversion::through(reading(0, 0), end, 1_000_000_000, 32);
        assert_eq!(line.unix_ns(50_000_000_000), unix_ns(50_001_000_000));
        assert_eq!(line.error_ns, 5_032);
    }
}
