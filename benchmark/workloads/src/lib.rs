//! What `moeity bench` and the comparison with peers both time: the work, and the machine's limits.
//!
//! The caller brings the data, and takes the samples.

mod layer;
pub mod limits;
pub mod models;
mod routing;

use std::time::Duration;

use moeity::{Dispatch, Exchange, Graph, Result, Round, Stream, View, ViewMut};

pub use layer::WholeLayer;
pub use routing::{Routing, SortOutputs};

/// The `index`th run of `rows` rows, starting again after the last.
pub fn batch(pool: View<'_>, index: usize, rows: usize) -> Result<View<'_>> {
    let start = index % (pool.rows() / rows) * rows;
    pool.slice_rows(start..start + rows)
}

/// One dispatch and combine. `experts` that do nothing return each round's rows as they are.
pub fn exchange_step(
    stream: &Stream,
    exchange: &mut Exchange,
    tokens: Dispatch<'_>,
    output: ViewMut<'_>,
    experts: impl Fn(&mut Round<'_, '_>) -> Result<()>,
) -> Result<()> {
    let mut step = exchange.dispatch(stream, tokens)?;
    while let Some(mut round) = step.next_round()? {
        experts(&mut round)?;
        round.send_back()?;
    }
    step.combine(output).map(drop)
}

/// The device's time for one replay. An untimed one keeps it busy while the host queues that one.
pub fn time_replay(stream: &Stream, graph: &mut Graph) -> Result<Duration> {
    graph.replay()?;
    stream.time(|| graph.replay())
}
