//! Taking samples: of calls on the host, and of graph replays on a device.

use std::time::Duration;

use moeity_workloads::time_replay;
use serde::Serialize;

use super::Bench;
use crate::failure::Result;

#[derive(Clone, Serialize)]
pub struct Timing {
    pub name: String,
    backend: &'static str,
    pub median_us: f64,
    pub limit_us: Option<f64>,
    /// What the limit is.
    pub limit: Option<&'static str>,
}

/// Gives the time of one run, measured anew.
pub type Sampler<'a> = Box<dyn FnMut() -> Result<Duration> + 'a>;

pub struct Limit<'a> {
    pub name: &'static str,
    pub sample: Sampler<'a>,
}

impl<'a> Limit<'a> {
    /// The limit of `factor` times the work.
    pub fn times(self, factor: f64) -> Self {
        let Self { name, mut sample } = self;
        Self { name, sample: Box::new(move || Ok(sample()?.mul_f64(factor))) }
    }
}

/// Runs in a sample, which should take a millisecond or more.
#[derive(Clone, Copy)]
pub struct Repeats {
    pub host: usize,
    pub device: usize,
}

impl<'a> Bench<'a> {
    /// Samples `work`. On a device it is captured once, so no sample holds the cost of launching.
    ///
    /// # Safety
    ///
    /// All that `work` queues uses only what the closure owns or borrows, and it does not wait.
    pub unsafe fn sampler(
        self,
        repeats: Repeats,
        mut work: impl FnMut() -> moeity::Result<()> + 'a,
    ) -> Result<Sampler<'a>> {
        let repeats = self.size(if self.is_host() { repeats.host } else { repeats.device }, 1);
        let mut all = move || (0..repeats).try_for_each(|_| work());
        // SAFETY: the sampler keeps `work`, and so all that the graph uses, and each sample waits.
        let graph = (!self.is_host()).then(|| unsafe { self.stream.capture(&mut all) });
        let mut graph = graph.transpose()?;
        Ok(Box::new(move || {
            let time = match &mut graph {
                None => self.stream.time(&mut all),
                Some(graph) => time_replay(self.stream, graph),
            };
            Ok(time? / repeats as u32)
        }))
    }

    /// The medians of our samples and the limit's, taken in turns.
    pub fn measure(
        self,
        name: String,
        ours: Sampler<'_>,
        limit: Option<&mut Limit<'_>>,
    ) -> Result<Timing> {
        self.measure_together(name, ours, limit, || Ok(()))
    }

    /// Like [`Self::measure`], for a rank that must `meet` the others before each sample.
    pub fn measure_together(
        self,
        name: String,
        mut ours: Sampler<'_>,
        mut limit: Option<&mut Limit<'_>>,
        mut meet: impl FnMut() -> Result<()>,
    ) -> Result<Timing> {
        let (mut times, mut limits) = (Vec::new(), Vec::new());
        for _ in 0..=self.size(15, 1) {
            meet()?;
            times.push(ours()?);
            if let Some(limit) = &mut limit {
                meet()?;
                limits.push((limit.sample)()?);
            }
        }
        // Freeing waits for a device, and so for what peers still do.
        meet()?;
        Ok(Timing {
            name,
            backend: self.stream.backend().info().backend,
            median_us: warm_median_us(&mut times).unwrap_or(0.0),
            limit_us: warm_median_us(&mut limits),
            limit: limit.map(|limit| limit.name),
        })
    }
}

/// The first sample only warms up.
fn warm_median_us(samples: &mut [Duration]) -> Option<f64> {
    let warm = samples.get_mut(1..)?;
    warm.sort();
    Some(1e6 * warm.get(warm.len() / 2)?.as_secs_f64())
}
