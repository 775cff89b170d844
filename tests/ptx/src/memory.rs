//! The state spaces of a block, and the checks of every access.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use crate::counts::Meter;
use crate::registers::{LANES, Mask, Row, Source, UNDEFINED, lanes_of, lanes_where};
use crate::{Launch, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Space {
    Generic,
    Global,
    Shared,
    Parameter,
}

impl Space {
    /// The generic address at which the space starts. No memory of the host lies in these windows.
    pub fn window(self) -> u64 {
        match self {
            Self::Generic | Self::Global => 0,
            Self::Shared => 1 << 62,
            Self::Parameter => 2 << 62,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Load,
    Store,
}

/// An operand such as `[%rd1+8]`.
pub struct Address {
    pub space: Space,
    pub base: Source,
    pub offset: u64,
}

/// Addresses that are valid, and where they lie on the host.
#[derive(Clone, Copy)]
struct Region {
    start: u64,
    bytes: u64,
    host: *mut u8,
}

impl Region {
    fn find(self, address: u64, bytes: u64) -> Option<*mut u8> {
        let offset = address.wrapping_sub(self.start);
        (offset < self.bytes && bytes <= self.bytes - offset)
            .then(|| self.host.wrapping_add(offset as usize))
    }
}

pub struct Memory<'a> {
    launch: &'a Launch<'a>,
    shared: Vec<u64>,
    parameter: Vec<u64>,
    pub meter: Option<&'a mut Meter>,
}

impl<'a> Memory<'a> {
    /// # Safety
    ///
    /// As for [`Kernel::run`](crate::Kernel::run), while this lives.
    pub unsafe fn new(launch: &'a Launch<'a>, meter: Option<&'a mut Meter>) -> Self {
        let word = |bytes: &[u8]| bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
        let shared = vec![UNDEFINED; launch.shared_bytes.div_ceil(8) as usize];
        Self { launch, shared, parameter: launch.argument.chunks(8).map(word).collect(), meter }
    }

    /// Checks an access of `bytes`, a power of two, at `bases` plus the operand's offset.
    pub fn reach(
        &mut self,
        &Address { space, offset, .. }: &Address,
        bases: &Row,
        lanes: Mask,
        bytes: u64,
        purpose: Use,
    ) -> Result<Reached<'_>> {
        // These spaces' addresses may be held in 32-bit registers.
        let width = if space.window() == 0 { u64::MAX } else { u32::MAX.into() };
        let mut starts = [std::ptr::null_mut(); LANES];
        let mut region = Region { start: 0, bytes: 0, host: std::ptr::null_mut() };
        for lane in lanes_of(lanes) {
            let address = bases[lane].wrapping_add(offset) & width;
            if address & (bytes - 1) != 0 {
                return Err(format!(
                    "lane {lane} has a misaligned {bytes}-byte access at {address:#x}"
                ));
            }
            starts[lane] = match region.find(address, bytes) {
                Some(start) => start,
                None => {
                    let name;
                    (region, name) = self.region(space, address);
                    region.find(address, bytes).ok_or_else(|| {
                        let (offset, size) = (address.wrapping_sub(region.start), region.bytes);
                        format!("lane {lane} overruns {name} of {size} bytes, at byte {offset}")
                    })?
                }
            };
        }
        if let Some(meter) = &mut self.meter {
            let addresses = starts.map(<*mut u8>::addr);
            let offsets = addresses.map(|at| at.wrapping_sub(self.shared.as_ptr().addr()));
            let is_shared = |offset| offset < self.launch.shared_bytes.into();
            let shared = lanes & lanes_where(&offsets.map(|it| it as u64), is_shared);
            meter.access_shared(&offsets, shared, bytes as usize);
            if purpose == Use::Load {
                meter.load_global(&addresses, lanes & !shared, bytes as usize);
            }
        }
        Ok(Reached { starts, lanes, bytes, memory: PhantomData })
    }

    /// Lands a copy, whose access [`Self::reach`] has checked and counted.
    pub fn write_shared(&mut self, offset: usize, bytes: &[u8]) {
        for (at, &byte) in (offset..).zip(bytes) {
            let mut word = self.shared[at / 8].to_ne_bytes();
            word[at % 8] = byte;
            self.shared[at / 8] = u64::from_ne_bytes(word);
        }
    }

    /// The only region that the address can be in, and its name.
    fn region(&mut self, space: Space, address: u64) -> (Region, &'static str) {
        let start_of = |own: Space| match space {
            Space::Generic => (address >> 32 == own.window() >> 32).then_some(own.window()),
            _ => (space == own).then_some(0),
        };
        if let Some(start) = start_of(Space::Shared) {
            let (bytes, host) = (self.launch.shared_bytes.into(), self.shared.as_mut_ptr().cast());
            return (Region { start, bytes, host }, "shared memory");
        }
        if let Some(start) = start_of(Space::Parameter) {
            let bytes = self.launch.argument.len() as u64;
            let host = self.parameter.as_mut_ptr().cast();
            return (Region { start, bytes, host }, "the parameter");
        }
        let after = self.launch.global.partition_point(|range| range.start as u64 <= address);
        let &Range { start, end } = self.launch.global[..after].last().unwrap_or(&(0..0));
        let host = std::ptr::with_exposed_provenance_mut(start);
        (Region { start: start as u64, bytes: (end - start) as u64, host }, "a global allocation")
    }
}

/// For each of `lanes`, `bytes` that are valid and aligned to their size.
///
/// Every access is atomic, since other ranks' kernels run meanwhile.
pub struct Reached<'a> {
    starts: [*mut u8; LANES],
    lanes: Mask,
    bytes: u64,
    memory: PhantomData<&'a mut ()>,
}

/// Runs `$work` for each lane, with `$cell` as its element `$index` of `$size` bytes.
macro_rules! for_each_cell {
    ($reached:ident[$index:expr; $size:ident], |$lane:ident, $cell:ident| $work:expr) => {
        match $size {
            1 => $reached.cells::<AtomicU8>($index).for_each(|($lane, $cell)| $work),
            2 => $reached.cells::<AtomicU16>($index).for_each(|($lane, $cell)| $work),
            4 => $reached.cells::<AtomicU32>($index).for_each(|($lane, $cell)| $work),
            _ => $reached.cells::<AtomicU64>($index).for_each(|($lane, $cell)| $work),
        }
    };
}

impl Reached<'_> {
    /// `T` is an atomic integer.
    fn cells<T: 'static>(&self, index: usize) -> impl Iterator<Item = (usize, &T)> {
        assert!((index + 1) * size_of::<T>() <= self.bytes as usize);
        // SAFETY: `reach` has checked the bytes, which hold this element.
        lanes_of(self.lanes)
            .map(move |lane| (lane, unsafe { &*self.starts[lane].cast::<T>().add(index) }))
    }

    /// Element `index` of each lane's vector, whose elements have `size` bytes.
    pub fn load(&self, index: usize, size: u64) -> Row {
        let mut row = [0; LANES];
        for_each_cell!(self[index; size], |lane, cell| row[lane] = cell.load(Relaxed) as _);
        row
    }

    pub fn store(&self, index: usize, size: u64, row: &Row) {
        for_each_cell!(self[index; size], |lane, cell| cell.store(row[lane] as _, Relaxed));
    }

    /// Replaces each lane's value by `change(lane, value)` in turn, and returns what each found.
    pub fn update(&self, change: impl Fn(usize, u64) -> u64) -> Row {
        let (mut row, size) = ([0; LANES], self.bytes);
        for_each_cell!(self[0; size], |lane, cell| {
            row[lane] = cell.update(SeqCst, SeqCst, |old| change(lane, old as _) as _) as _;
        });
        row
    }
}
