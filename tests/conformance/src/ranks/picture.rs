//! The oracle's rows, laid out as the arrays that a rank receives.

use moeity_core::{Arrangement, DType, Result};

use super::oracle::Row;
use super::{Form, Payload, Setup};
use crate::tensor::Tensor;

pub fn transposed(matrix: &Tensor) -> Tensor {
    Tensor::from_integers((matrix.dtype, matrix.cols, matrix.rows), |i, j| {
        matrix.integer(j * matrix.cols + i)
    })
}

/// A round as its rank must see it.
pub struct Picture {
    /// In the order in which a trial keeps them.
    pub arrays: Vec<(&'static str, Tensor)>,
    pub live: Vec<usize>,
    pub outputs: Tensor,
}

impl Picture {
    pub fn of(setup: &Setup, rank: usize, arrived: &[Row]) -> Result<Self> {
        let (is_by_token, layout) = (setup.form == Form::ByToken, setup.layout);
        let buckets = if is_by_token { 1 } else { setup.experts_of(rank).len() };
        let capacity = setup.exchange().size()?.capacity;
        let mut counts = vec![0_usize; buckets];
        arrived.iter().for_each(|row| counts[row.local_expert] += 1);
        let mut offsets = vec![0];
        let len = match layout.arrangement {
            Arrangement::Masked(max_rows) => {
                offsets.extend((1..=buckets).map(|bucket| bucket * max_rows));
                buckets * max_rows
            }
            Arrangement::Blocks(block) => {
                counts.iter().for_each(|count| {
                    offsets.push(offsets[offsets.len() - 1] + count.next_multiple_of(block))
                });
                (capacity + buckets.min(capacity) * (block - 1)) / block * block
            }
        };
        let (mut at, mut next) = (vec![None; len], offsets.clone());
        for row in arrived {
            at[next[row.local_expert]] = Some(row);
            next[row.local_expert] += 1;
        }

        let matrix = |(dtype, cols): (DType, usize), rows, part: fn(&Row) -> Option<&Tensor>| {
            let mut all = Tensor::filled((dtype, rows, cols), 0xff);
            for (to, row) in all.bytes.chunks_mut(cols * dtype.size()).zip(&at) {
                row.and_then(part).into_iter().for_each(|from| to.copy_from_slice(&from.bytes));
            }
            all
        };
        let (payload, scales) = match setup.payload {
            Payload::Plain => ((setup.dtype, setup.hidden), None),
            Payload::Opaque(bytes, scales) => ((DType::U8, bytes), scales.map(|it| (it.0, it.1))),
            Payload::Quantized(dtype, scales) if scales.is_ue8m0() => {
                ((dtype, setup.hidden), Some((DType::I32, setup.hidden.div_ceil(512))))
            }
            Payload::Quantized(dtype, _) => {
                ((dtype, setup.hidden), Some((DType::F32, setup.hidden.div_ceil(128))))
            }
        };
        let mut arrays = vec![("rows", matrix(payload, len, |row| Some(&row.payload)))];
        arrays.extend(scales.map(|scales| match setup.has_column_major_scales() {
            true => (
                "scales",
                transposed(&matrix(scales, len.next_multiple_of(4), |row| row.scales.as_ref())),
            ),
            false => ("scales", matrix(scales, len, |row| row.scales.as_ref())),
        }));

        let words = |values: &[usize]| {
            Tensor::from_integers((DType::I32, 1, values.len()), |_, i| values[i] as i64)
        };
        let (rows, cols) = if is_by_token { (len, setup.spec.ids_per_token()) } else { (1, len) };
        let slot = |i: usize, j: usize| {
            if is_by_token { at[i].map(|row| row.slots[j]) } else { at[j].map(|row| row.slots[0]) }
        };
        arrays.extend([
            ("counts", words(&counts)),
            (
                "experts",
                Tensor::from_integers((DType::I32, rows, cols), |i, j| {
                    slot(i, j).map_or(-1, |it| it.0)
                }),
            ),
            (
                "weights",
                Tensor::from_floats((DType::F32, rows, cols), |i, j| {
                    slot(i, j).map_or(0.0, |it| it.1)
                }),
            ),
        ]);
        if !is_by_token {
            let padding = len | usize::from(layout.packed_indices) << 24;
            let indices: Vec<_> =
                (0..len).map(|row| if at[row].is_some() { row } else { padding }).collect();
            arrays.extend([
                ("offsets", words(&offsets)),
                ("indices", words(&indices)),
                ("total", words(&[offsets[buckets], len])),
            ]);
            if let Arrangement::Blocks(block) = layout.arrangement {
                let ids: Vec<_> = at
                    .iter()
                    .step_by(block)
                    .map(|row| row.map_or(usize::MAX, |row| row.local_expert))
                    .collect();
                arrays.push(("block ids", words(&ids)));
            }
        }
        let live = (0..len).filter(|&row| at[row].is_some()).collect();
        Ok(Self {
            arrays,
            live,
            outputs: matrix((setup.dtype, setup.hidden), len, |row| Some(&row.output)),
        })
    }
}
