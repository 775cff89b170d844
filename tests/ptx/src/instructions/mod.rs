//! What each instruction does. An opcode is matched whole, so an unknown modifier is refused too.
//!
//! ptxas has accepted the text, so combinations that the manual forbids need no refusal here.

mod access;
mod collective;
mod convert;
mod copy;
mod float;
mod halves;
mod integer;
mod matrix;
mod moves;

use std::array;

pub use self::copy::Copies;
use crate::Result;
use crate::block::Block;
use crate::operands::Operands;
use crate::parse::Statement;
use crate::registers::{Mask, Register, Registers, Row, Source};

pub struct Instruction {
    /// A predicate, and the value with which a lane executes the instruction.
    pub guard: Option<(Source, bool)>,
    pub action: Action,
    pub kind: Kind,
    pub statement: Statement,
}

/// What tells a main loop.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Product,
    GlobalLoad,
    Other,
}

impl Kind {
    pub fn of(opcode: &[&str]) -> Self {
        match opcode {
            ["mma", ..] => Self::Product,
            ["ld" | "cp", rest @ ..] if rest.contains(&"global") => Self::GlobalLoad,
            _ => Self::Other,
        }
    }
}

pub enum Action {
    Compute(Step),
    /// A load on which a thread may spin.
    Poll(Step),
    /// A step that runs once all the lanes in the mask `members` have arrived, on exactly those.
    Collective {
        members: Source,
        step: Step,
    },
    Branch {
        label: String,
        to: usize,
    },
    /// A branch to entry `index` of the table at `label`.
    Switch {
        index: Source,
        label: String,
        to: Vec<usize>,
    },
    Barrier,
    Sleep,
    Exit,
}

pub type Step = Box<dyn Fn(Executing<'_, '_>) -> Result + Send + Sync>;

/// The lanes of a warp that execute a step, and what they can reach.
pub struct Executing<'a, 'b> {
    pub lanes: Mask,
    pub registers: &'a mut Registers,
    pub copies: &'a mut Copies,
    pub block: &'a mut Block<'b>,
}

impl Executing<'_, '_> {
    fn write(&mut self, target: Register, values: &Row) {
        self.registers.write(target, self.lanes, values);
    }
}

/// `opcode` is the instruction's name and then its modifiers.
pub fn decode(opcode: &[&str], operands: &mut Operands<'_>) -> Result<Action> {
    let action = match opcode {
        ["bra"] | ["bra", "uni"] => Some(Action::Branch { label: operands.text()?.into(), to: 0 }),
        ["brx", "idx"] | ["brx", "idx", "uni"] => {
            let (index, label) = (operands.source()?, operands.text()?.into());
            Some(Action::Switch { index, label, to: Vec::new() })
        }
        ["ret" | "exit"] => Some(Action::Exit),
        ["bar", "sync"] | ["barrier", "sync", "aligned"] => {
            operands.source().map(|_| Some(Action::Barrier))?
        }
        ["nanosleep", "u32"] => operands.source().map(|_| Some(Action::Sleep))?,
        // A launch starts only when the one before it has ended.
        ["griddepcontrol", "wait" | "launch_dependents"] => Some(nothing()),
        ["ld" | "st" | "atom" | "red" | "prefetch" | "cvta" | "fence" | "membar", ..] => {
            access::decode(opcode, operands)?
        }
        ["bar" | "shfl" | "vote" | "redux" | "match", ..] => collective::decode(opcode, operands)?,
        ["mma" | "ldmatrix", ..] => matrix::decode(opcode, operands)?,
        ["cp", "async", modifiers @ ..] => copy::decode(modifiers, operands)?,
        ["cvt", modifiers @ ..] => convert::decode(modifiers, operands)?,
        [name @ ("mov" | "selp"), kind] => moves::decode(name, kind, operands)?,
        [name @ .., "f32"] => float::decode(name, operands)?,
        [name @ .., kind @ ("f16" | "f16x2" | "bf16" | "bf16x2")] => {
            halves::decode(name, kind, operands)?
        }
        [name @ .., kind] => integer::decode(name, kind, operands)?,
        [] => None,
    };
    action.ok_or_else(|| format!("unknown instruction {}", opcode.join(".")))
}

fn step(work: impl Fn(Executing<'_, '_>) -> Result + Send + Sync + 'static) -> Step {
    Box::new(work)
}

fn nothing() -> Action {
    Action::Compute(step(|_| Ok(())))
}

/// An instruction `d, a, b, ...` in which each lane works out `d` from its own `N` sources.
/// Idle lanes work it out too, so `function` must take any values.
fn lanewise<const N: usize>(
    operands: &mut Operands<'_>,
    function: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
) -> Result<Option<Action>> {
    let (target, sources) = (operands.target()?, operands.sources::<N>()?);
    Ok(Some(Action::Compute(step(move |mut warp| {
        let rows = sources.each_ref().map(|source| warp.registers.read(source));
        let values = array::from_fn(|lane| function(array::from_fn(|index| rows[index][lane])));
        warp.write(target, &values);
        Ok(())
    }))))
}

/// An integer type, or the bits of another.
#[derive(Clone, Copy)]
struct Type {
    bits: u32,
    mask: u64,
    /// The sign bit, or 0 for a type that has none.
    sign: u64,
}

impl Type {
    fn integer(name: &str) -> Option<Self> {
        let (kind, bits) = match name.split_at_checked(1)? {
            ("p", "red") => ("b", 1),
            (kind @ ("b" | "u" | "s"), bits @ ("8" | "16" | "32" | "64")) => {
                (kind, bits.parse().ok()?)
            }
            _ => return None,
        };
        Some(Self {
            bits,
            mask: u64::MAX >> (64 - bits),
            sign: u64::from(kind == "s") << (bits - 1),
        })
    }

    /// For instructions that only move a value.
    fn any(name: &str) -> Option<Self> {
        Self::integer(if name == "f32" { "b32" } else { name })
    }

    fn bytes(self) -> u64 {
        u64::from(self.bits / 8)
    }

    /// A number that orders values as the type does.
    fn key(self, x: u64) -> u64 {
        x & self.mask ^ self.sign
    }

    /// The value in 64 bits.
    fn extend(self, x: u64) -> u64 {
        self.key(x).wrapping_sub(self.sign)
    }

    fn value(self, x: u64) -> i128 {
        i128::from(self.key(x)) - i128::from(self.sign)
    }

    fn min(self, a: u64, b: u64) -> u64 {
        if self.key(a) < self.key(b) { a } else { b }
    }

    fn max(self, a: u64, b: u64) -> u64 {
        if self.key(a) > self.key(b) { a } else { b }
    }

    /// The nearest value that the type has.
    fn saturate(self, value: i128) -> u64 {
        value.clamp(-i128::from(self.sign), i128::from(self.mask - self.sign)) as u64
    }
}

/// An operation of `atom`, `red` and `redux`.
fn reduction(name: &str) -> Option<fn(Type, u64, u64) -> u64> {
    Some(match name {
        "add" => |_, a, b| a.wrapping_add(b),
        "and" => |_, a, b| a & b,
        "or" => |_, a, b| a | b,
        "xor" => |_, a, b| a ^ b,
        "exch" => |_, _, b| b,
        "min" => Type::min,
        "max" => Type::max,
        _ => return None,
    })
}
