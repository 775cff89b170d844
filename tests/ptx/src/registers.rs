//! A warp's registers.
//!
//! Every value has 64 bits. Those above its type's width mean nothing, so an instruction that cares
//! extends its operands first. A predicate is the lowest bit.

use std::array;
use std::sync::Mutex;

use moeity_sim::POISON;

/// Threads in a warp.
pub const LANES: usize = 32;

/// A value for each lane.
pub type Row = [u64; LANES];
/// A bit for each lane.
pub type Mask = u32;

/// What a register holds before it is written, and the result where the manual names none.
pub const UNDEFINED: u64 = POISON as u64 * 0x0001_0001_0001_0001;

/// The first registers of every kernel. The last takes results that nobody wants.
pub const SPECIAL: [&str; 6] = ["%tid.x", "%laneid", "%ntid.x", "%ctaid.x", "%nctaid.x", "_"];

#[derive(Clone, Copy)]
pub struct Register(pub usize);

#[derive(Clone)]
pub enum Source {
    Register(Register),
    Constant(Box<Row>),
}

impl Source {
    pub fn constant(value: u64) -> Self {
        Self::Constant(Box::new([value; LANES]))
    }
}

pub fn has(mask: Mask, lane: usize) -> bool {
    mask >> lane & 1 != 0
}

pub fn lanes_of(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = mask.trailing_zeros() as usize;
        mask &= mask.checked_sub(1)?;
        Some(lane)
    })
}

/// The lanes whose value passes the test.
pub fn lanes_where(row: &Row, test: impl Fn(u64) -> bool) -> Mask {
    (0..LANES).fold(0, |mask, lane| mask | Mask::from(test(row[lane])) << lane)
}

/// The lanes whose predicate is true.
pub fn true_lanes(predicates: &Row) -> Mask {
    lanes_where(predicates, |predicate| predicate & 1 != 0)
}

/// PTX declares thousands of registers, so each gets its row only when it is first written.
pub struct Registers {
    /// For each register, its place in `rows`. Row 0 is undefined.
    places: Vec<u32>,
    rows: Vec<Row>,
}

/// The storage of warps that have ended, since fresh pages cost more than a short kernel does.
static SPARE: Mutex<Vec<Vec<Row>>> = Mutex::new(Vec::new());

impl Registers {
    /// The registers of the warp that starts at thread `first` of `threads`, in `block` of `blocks`.
    pub fn new(count: usize, [first, threads, block, blocks]: [u32; 4]) -> Self {
        let mut rows = SPARE.lock().unwrap().pop().unwrap_or_default();
        rows.clear();
        rows.push([UNDEFINED; LANES]);
        let mut registers = Self { places: vec![0; count], rows };
        let counting = [first, 0].map(|first| array::from_fn(|lane| first as u64 + lane as u64));
        let uniform = [threads, block, blocks].map(|value| [value.into(); LANES]);
        for (index, row) in counting.iter().chain(&uniform).enumerate() {
            registers.write(Register(index), Mask::MAX, row);
        }
        registers
    }

    #[inline]
    pub fn read<'a>(&'a self, source: &'a Source) -> &'a Row {
        match source {
            Source::Register(register) => &self.rows[self.places[register.0] as usize],
            Source::Constant(row) => row,
        }
    }

    #[inline(never)]
    pub fn write(&mut self, register: Register, lanes: Mask, values: &Row) {
        let place = &mut self.places[register.0];
        if *place == 0 {
            *place = self.rows.len() as u32;
            self.rows.push([UNDEFINED; LANES]);
        }
        let row = &mut self.rows[*place as usize];
        if lanes == Mask::MAX {
            *row = *values;
        } else {
            lanes_of(lanes).for_each(|lane| row[lane] = values[lane]);
        }
    }
}

impl Drop for Registers {
    fn drop(&mut self) {
        SPARE.lock().unwrap().push(std::mem::take(&mut self.rows));
    }
}
