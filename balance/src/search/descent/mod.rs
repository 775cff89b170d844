//! Lowering the busiest rank, one cheap step at a time.
//!
//! A step rotates experts among slots, or gives a spare replica's slot to another expert. It is
//! worth the fall in the ranks' excess over a ceiling, for each move that it costs.

mod state;
mod steps;

use super::layer::Row;
pub(crate) use state::Descent;
use steps::{NOISE, Step};

impl Descent<'_> {
    /// Takes at most `steps` steps toward `ceiling`, and returns the row.
    pub fn run(mut self, ceiling: f64, steps: usize) -> Row {
        let _ = (0..steps).all(|_| self.step(ceiling));
        self.row
    }

    /// Takes the best step, if the busiest rank is above `ceiling` and one helps it.
    pub fn step(&mut self, ceiling: f64) -> bool {
        let peak = self.peak();
        let hot = self.rank_loads.iter().position(|&load| load == peak);
        let Some(hot) = hot.filter(|_| peak > ceiling + NOISE) else { return false };
        self.best_step(hot, ceiling).map(|step| self.take(step)).is_some()
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Cycle(slots) => {
                let first = self.row[slots[0]];
                for pair in slots.windows(2) {
                    self.set(pair[0], self.row[pair[1]]);
                    self.slot_loads.swap(pair[0], pair[1]);
                }
                self.set(slots[slots.len() - 1], first);
                for rank in slots.into_iter().map(|slot| self.layer.topology.rank_of(slot)) {
                    let slots = self.layer.slots_of(rank..rank + 1);
                    self.rank_loads[rank] = self.slot_loads[slots].iter().sum();
                }
            }
            Step::Replace(slot, expert) => {
                self.counts[self.row[slot] as usize] -= 1;
                self.counts[expert as usize] += 1;
                self.set(slot, expert);
                self.slot_loads = self.layer.slot_loads(&self.row);
                self.rank_loads = self.layer.rank_loads(&self.slot_loads);
            }
        }
    }
}
