//! The scheduler of one warp.
//!
//! Lanes that branch apart become paths of their own. The path that is earliest in the text runs
//! first, and joins any path that it catches up with.

use crate::block::Block;
use crate::instructions::{Action, Copies, Executing, Instruction, Step};
use crate::registers::{Mask, Registers, Source, lanes_of, lanes_where, true_lanes};
use crate::{Kernel, Result};

/// Loads of flags after which a warp gives way, so that a loop that never sleeps starves nobody.
const POLLS: u32 = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Ready,
    Asleep,
    /// At a barrier or a collective, for other threads.
    Waiting,
}

/// Lanes that are at the same instruction.
#[derive(Clone, Copy)]
struct Path {
    at: usize,
    lanes: Mask,
    state: State,
}

pub struct Warp<'a> {
    pub index: u32,
    instructions: &'a [Instruction],
    registers: Registers,
    copies: Copies,
    /// Lanes that are in none have exited.
    paths: Vec<Path>,
    polls: u32,
}

impl<'a> Warp<'a> {
    pub fn new(index: u32, kernel: &'a Kernel, registers: Registers) -> Self {
        let paths = vec![Path { at: 0, lanes: Mask::MAX, state: State::Ready }];
        Self {
            index,
            instructions: &kernel.instructions,
            registers,
            copies: Copies::default(),
            paths,
            polls: 0,
        }
    }

    pub fn has_exited(&self) -> bool {
        self.paths.is_empty()
    }

    pub fn is_asleep(&self) -> bool {
        self.paths.iter().any(|path| path.state == State::Asleep)
    }

    /// The barrier at which all lanes wait, if they do.
    pub fn barrier(&self) -> Option<usize> {
        let [Path { at, lanes: Mask::MAX, state: State::Waiting }] = self.paths[..] else {
            return None;
        };
        matches!(self.instructions[at].action, Action::Barrier).then_some(at)
    }

    pub fn pass_barrier(&mut self) {
        self.paths[0] = Path { at: self.paths[0].at + 1, lanes: Mask::MAX, state: State::Ready };
    }

    /// The lanes of each path, and their next instruction.
    pub fn places(&self) -> impl Iterator<Item = (Mask, &'a Instruction)> {
        self.paths.iter().map(|path| (path.lanes, &self.instructions[path.at]))
    }

    /// Wakes the lanes that sleep, and runs until every lane sleeps, waits or has exited.
    pub fn run(&mut self, block: &mut Block<'_>) -> Result {
        for path in self.paths.iter_mut().filter(|path| path.state == State::Asleep) {
            path.state = State::Ready;
        }
        let ready = |path: &Path| (path.state == State::Ready).then_some(path.at);
        while let Some(mut at) = self.paths.iter().filter_map(ready).min() {
            let joined = self.paths.extract_if(.., |path| path.at == at);
            let lanes = joined.fold(0, |lanes, path| lanes | path.lanes);
            self.follow(&mut at, lanes, block).map_err(|fault| {
                format!("warp {}, {}: {fault}", self.index, self.instructions[at].statement)
            })?;
        }
        Ok(())
    }

    /// Takes lanes on from `at`, until they branch, stop or meet others.
    fn follow(&mut self, at: &mut usize, lanes: Mask, block: &mut Block<'_>) -> Result {
        let meeting = self.paths.iter().map(|path| path.at).filter(|other| other > at).min();
        while Some(*at) != meeting {
            let (Instruction { guard, action, kind, .. }, next) =
                (&self.instructions[*at], *at + 1);
            if let Some(meter) = &mut block.memory.meter {
                meter.issue(*at, *kind);
            }
            let active = match guard {
                Some((predicate, true)) => lanes & true_lanes(self.registers.read(predicate)),
                Some((predicate, false)) => lanes & !true_lanes(self.registers.read(predicate)),
                None => lanes,
            };
            let left = match action {
                _ if active == 0 => 0,
                Action::Compute(step) => self.execute(step, active, block).map(|()| 0)?,
                Action::Poll(step) => {
                    self.execute(step, active, block)?;
                    self.polls = (self.polls + 1) % POLLS;
                    self.add(next, if self.polls == 0 { active } else { 0 }, State::Asleep)
                }
                Action::Collective { members, step } => {
                    let waiting = self.meet(members, step, active, block)?;
                    self.add(*at, waiting, State::Waiting)
                }
                Action::Branch { to, .. } => self.add(*to, active, State::Ready),
                Action::Switch { index, to, .. } => self.switch(index, to, active)?,
                Action::Barrier => self.add(*at, active, State::Waiting),
                Action::Sleep => self.add(next, active, State::Asleep),
                Action::Exit => active,
            };
            if left != 0 {
                self.add(next, lanes & !left, State::Ready);
                return Ok(());
            }
            *at = next;
        }
        self.add(*at, lanes, State::Ready);
        Ok(())
    }

    /// Sends each lane to its entry of the table, and returns them all.
    fn switch(&mut self, index: &Source, table: &[usize], lanes: Mask) -> Result<Mask> {
        let (indices, mut rest) = (*self.registers.read(index), lanes);
        while let Some(lane) = lanes_of(rest).next() {
            let index = indices[lane] as u32;
            let to = table
                .get(index as usize)
                .ok_or_else(|| format!("lane {lane} has no target {index}"))?;
            rest &=
                !self.add(*to, rest & lanes_where(&indices, |it| it as u32 == index), State::Ready);
        }
        Ok(lanes)
    }

    /// Makes a path of `lanes`, and returns them.
    fn add(&mut self, at: usize, lanes: Mask, state: State) -> Mask {
        self.paths.extend((lanes != 0).then_some(Path { at, lanes, state }));
        lanes
    }

    #[inline]
    fn execute(&mut self, step: &Step, lanes: Mask, block: &mut Block<'_>) -> Result {
        step(Executing { lanes, registers: &mut self.registers, copies: &mut self.copies, block })
    }

    /// Runs a collective for each set of members that is complete, and returns the other lanes.
    fn meet(
        &mut self,
        members: &Source,
        step: &Step,
        mut arrived: Mask,
        block: &mut Block<'_>,
    ) -> Result<Mask> {
        let mut waiting = 0;
        while arrived != 0 {
            let masks = self.registers.read(members);
            let mask = masks[arrived.trailing_zeros() as usize] as Mask;
            let agreed = arrived & lanes_where(masks, |other| other as Mask == mask);
            if let Some(lane) = lanes_of(agreed & !mask).next() {
                return Err(format!("lane {lane} is not in its own member mask {mask:#010x}"));
            }
            if agreed == mask {
                self.execute(step, mask, block)?;
            } else {
                waiting |= agreed;
            }
            arrived &= !agreed;
        }
        Ok(waiting)
    }
}
