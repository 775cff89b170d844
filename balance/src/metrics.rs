use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use moeity_core::{Recording, Result};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::Statistics;

/// The latest recording as Prometheus metrics, which `docs/rebalancing.md` lists. Clones share them.
#[derive(Clone, Debug)]
pub struct Metrics(Arc<Latest>);

/// Replaced whole, so that a scrape never sees parts of two recordings.
#[derive(Debug, Default)]
struct Latest(Mutex<Option<Snapshot>>);

#[derive(Debug)]
struct Snapshot {
    statistics: Statistics,
    overwritten_passes: u64,
    dropped_tokens: u64,
}

impl Metrics {
    /// Adds the metrics to `registry`. They appear after the first [`Self::update`].
    pub fn register(registry: &mut Registry) -> Self {
        let latest = Arc::<Latest>::default();
        registry.register_collector(Box::new(latest.clone()));
        Self(latest)
    }

    /// Shows `recording`, which should be [merged](Recording::merge) over the ranks.
    pub fn update(&self, recording: &Recording) -> Result<()> {
        let Recording { overwritten_passes, dropped_tokens, .. } = *recording;
        let statistics = Statistics::of(recording)?;
        let snapshot = Snapshot { statistics, overwritten_passes, dropped_tokens };
        *self.0.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(snapshot);
        Ok(())
    }
}

impl Collector for Latest {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let latest = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(Snapshot { statistics, overwritten_passes, dropped_tokens }) = &*latest else {
            return Ok(());
        };
        let help = "The mean rank's rows over the busiest rank's, in the last passes.";
        let mut gauge =
            encoder.encode_descriptor("moeity_balancedness", help, None, MetricType::Gauge)?;
        for window in Statistics::WINDOWS {
            if let Some(balancedness) = statistics.balancedness(window) {
                gauge.encode_family(&[("passes", window)])?.encode_gauge(&balancedness)?;
            }
        }
        if let Some(imbalance) = statistics.imbalance() {
            let help = "The busiest rank's rows over the mean, in the whole recording.";
            let mut gauge =
                encoder.encode_descriptor("moeity_imbalance", help, None, MetricType::Gauge)?;
            gauge.encode_gauge(&imbalance)?;
        }
        let help = "Rows sent from one rank to another.";
        let mut counter =
            encoder.encode_descriptor("moeity_traffic_rows", help, None, MetricType::Counter)?;
        for (from, sent) in statistics.traffic().enumerate() {
            for (to, rows) in sent.iter().enumerate() {
                let labels = [("from", from), ("to", to)];
                counter.encode_family(&labels)?.encode_counter::<NoLabelSet, _, u64>(rows, None)?;
            }
        }
        for (name, help, count) in [
            ("moeity_overwritten_passes", "Passes that have left the ring.", overwritten_passes),
            ("moeity_dropped_tokens", "Tokens that found their buffer full.", dropped_tokens),
        ] {
            let mut counter = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            counter.encode_counter::<NoLabelSet, _, u64>(count, None)?;
        }
        Ok(())
    }
}
