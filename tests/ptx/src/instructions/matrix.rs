//! `mma` and `ldmatrix`. Their layouts and their arithmetic are the simulator's.

use std::array;

use moeity_sim::matrix::{MatrixCores, ldmatrix_source};

use super::{Action, Step, step};
use crate::Result;
use crate::memory::{Space, Use};
use crate::operands::Operands;
use crate::registers::{LANES, Mask, Row, Source};

const CORES: MatrixCores = MatrixCores::Nvidia;

pub fn decode(opcode: &[&str], o: &mut Operands<'_>) -> Result<Option<Action>> {
    let step = match *opcode {
        [
            "mma",
            "sync",
            "aligned",
            "m16n8k16",
            "row",
            "col",
            "f32",
            a @ ("bf16" | "f16"),
            b,
            "f32",
        ] if a == b => product(a == "f16", o)?,
        [
            "ldmatrix",
            "sync",
            "aligned",
            "m8n8",
            "x1" | "x2" | "x4",
            "shared" | "shared::cta",
            "b16",
        ] => load_matrices(o)?,
        _ => return Ok(None),
    };
    Ok(Some(Action::Collective { members: Source::constant(Mask::MAX.into()), step }))
}

/// `d, a, b, c`. A register of `a` or `b` holds two elements.
fn product(is_f16: bool, o: &mut Operands<'_>) -> Result<Step> {
    let targets = o.target_vector()?;
    let sources = [o.source_vector()?, o.source_vector()?, o.source_vector()?];
    Ok(step(move |mut warp| {
        let read =
            |operand: usize, register: usize| warp.registers.read(&sources[operand][register]);
        let (mut a, mut b, mut sums) = ([[0; 16]; 16], [[0; 16]; 8], [[0.0; 16]; 8]);
        for element in 0..8 {
            for (lane, pair) in read(0, element / 2).iter().enumerate() {
                let (row, k) = CORES.a(lane, element);
                a[k][row] = (pair >> (element % 2 * 16)) as u16;
            }
        }
        for element in 0..4 {
            let (pairs, before) = (read(1, element / 2), read(2, element));
            for lane in 0..LANES {
                let (column, k) = CORES.b(lane, element);
                b[column][k] = (pairs[lane] >> (element % 2 * 16)) as u16;
                let (row, column) = CORES.d(lane, element);
                sums[column][row] = f32::from_bits(before[lane] as u32);
            }
        }
        warp.block.accumulation.multiply_add(is_f16, &a, &b, &mut sums);
        for (element, &target) in targets.iter().enumerate() {
            let values = array::from_fn(|lane| {
                let (row, column) = CORES.d(lane, element);
                sums[column][row].to_bits().into()
            });
            warp.write(target, &values);
        }
        Ok(())
    }))
}

/// `d, [a]`. Eight lanes name the rows of each matrix, which fills one register.
fn load_matrices(o: &mut Operands<'_>) -> Result<Step> {
    let (targets, address) = (o.target_vector()?, o.address(Space::Shared)?);
    let naming = Mask::MAX >> (LANES - 8 * targets.len());
    Ok(step(move |mut warp| {
        let bases = warp.registers.read(&address.base);
        let reached = warp.block.memory.reach(&address, bases, naming, 16, Use::Load)?;
        let words: [Row; 4] = array::from_fn(|word| reached.load(word, 4));
        for (register, &target) in targets.iter().enumerate() {
            let values = array::from_fn(|lane| {
                let (row, word) = ldmatrix_source(lane, register);
                words[word][row]
            });
            warp.write(target, &values);
        }
        Ok(())
    }))
}
