use moeity_core::{PassKind, Recording, Result};

/// How evenly the ranks were loaded, from a recording of all of them.
///
/// The *balancedness* of a layer is the mean rank's rows over the busiest rank's. Layers and passes
/// with no rows are left out of every average.
#[derive(Clone, Debug, PartialEq)]
pub struct Statistics {
    ranks: usize,
    /// Each pass that has rows, oldest first, with the mean over its layers.
    passes: Vec<(PassKind, f64)>,
    layers: Vec<Option<f64>>,
    traffic: Vec<u64>,
}

impl Statistics {
    /// The numbers of passes that engines report balancedness over.
    pub const WINDOWS: [usize; 3] = [10, 100, 1000];

    /// Reads `recording`, which should be [merged](Recording::merge) over the ranks.
    pub fn of(recording: &Recording) -> Result<Self> {
        recording.validate()?;
        let ranks = recording.ranks;
        let passes = recording.passes.iter().filter_map(|pass| {
            let layers = pass.counts.by_rank.chunks(ranks).filter_map(balancedness);
            Some((pass.kind, mean(layers)?))
        });
        Ok(Self {
            ranks,
            passes: passes.collect(),
            layers: recording.totals.by_rank.chunks(ranks).map(balancedness).collect(),
            traffic: recording.traffic.clone(),
        })
    }

    /// The mean balancedness of the last `passes` passes, or of as many as the recording has.
    pub fn balancedness(&self, passes: usize) -> Option<f64> {
        mean(self.passes.iter().rev().take(passes).map(|pass| pass.1))
    }

    /// Like [`Self::balancedness`], over the passes of one kind.
    pub fn balancedness_of(&self, kind: PassKind, passes: usize) -> Option<f64> {
        let of_kind = self.passes.iter().rev().filter(|pass| pass.0 == kind);
        mean(of_kind.take(passes).map(|pass| pass.1))
    }

    /// The busiest rank's total over the mean, averaged over layers. It is what a plan predicts.
    pub fn imbalance(&self) -> Option<f64> {
        mean(self.layers.iter().flatten().map(|balancedness| 1.0 / balancedness))
    }

    /// For each rank, the rows that it sent to each rank, itself included.
    pub fn traffic(&self) -> impl ExactSizeIterator<Item = &[u64]> + DoubleEndedIterator + Clone {
        self.traffic.chunks_exact(self.ranks)
    }
}

fn balancedness<T: Copy + Into<u128>>(rows: &[T]) -> Option<f64> {
    let rows_of = || rows.iter().map(|&rows| rows.into());
    let most = rows_of().max().filter(|&most| most > 0)?;
    Some(rows_of().sum::<u128>() as f64 / (most * rows.len() as u128) as f64)
}

fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}
