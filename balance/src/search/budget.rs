//! Sharing moves among layers.

use super::layer::Row;
use super::path::{Options, Point};

#[derive(Clone, Copy)]
pub(crate) enum Goal {
    /// This imbalance, with the fewest moves.
    Imbalance(f64),
    /// The lowest imbalance, with at most these moves.
    Moves(usize),
}

/// A later point of a layer, and what going there gains and costs.
#[derive(Clone, Copy)]
struct Offer {
    point: usize,
    gain: f64,
    cost: usize,
}

/// Starts each layer at its cheapest row, and buys the steepest fall for a move, in any layer,
/// until the goal is met.
pub(crate) fn choose(mut layers: Vec<Options>, goal: Goal) -> Vec<Row> {
    layers.iter_mut().for_each(Options::keep_efficient);
    let loaded = || layers.iter().filter(|layer| layer.has_load()).map(|layer| layer.points[0]);
    let (mut need, mut budget) = match goal {
        Goal::Imbalance(target) => (loaded().map(|it| it.peak - target).sum(), usize::MAX),
        Goal::Moves(moves) => {
            (f64::INFINITY, moves.saturating_sub(loaded().map(|it| it.moves).sum()))
        }
    };
    let mut chosen = vec![0; layers.len()];
    let mut offers: Vec<_> = layers.iter().map(|it| offer(&it.points, 0, need, budget)).collect();
    while need > 0.0 {
        let open = offers.iter().enumerate().filter_map(|(layer, it)| Some((layer, (*it)?)));
        let Some((taker, taken)) = open.max_by(|a, b| a.1.slope().total_cmp(&b.1.slope())) else {
            break;
        };
        (chosen[taker], need, budget) = (taken.point, need - taken.gain, budget - taken.cost);
        for (layer, stale) in offers.iter_mut().enumerate() {
            if layer == taker || stale.is_some_and(|it| it.gain > need || it.cost > budget) {
                *stale = offer(&layers[layer].points, chosen[layer], need, budget);
            }
        }
    }
    layers.iter().zip(chosen).map(|(layer, point)| layer.row(layer.points[point])).collect()
}

/// The steepest way on from point `at`. A gain beyond the `need` is worth nothing.
fn offer(points: &[Point], at: usize, need: f64, budget: usize) -> Option<Offer> {
    let to = |point: usize| Offer {
        point,
        gain: need.min(points[at].peak - points[point].peak),
        cost: points[point].moves - points[at].moves,
    };
    let affordable = (at + 1..points.len()).map(to).take_while(|offer| offer.cost <= budget);
    affordable.max_by(|a, b| a.slope().total_cmp(&b.slope()))
}

impl Offer {
    fn slope(self) -> f64 {
        self.gain / self.cost as f64
    }
}
