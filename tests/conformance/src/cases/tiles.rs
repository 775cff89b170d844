//! The edges of the tiles in which a GPU's matrix cores take the bundled experts. Other backends must pass too.

use moeity_core::{DType, Precision, WeightFormat};
use proptest::prelude::*;

use super::multiply::BAD_SEGMENTS;
use crate::context::{Checked, Context, each};
use crate::experts::Experts;
use crate::job::same;
use crate::storage::Content;
use crate::strategies::{chance, one_of};
use crate::tensor::Tensor;

/// Enough padding that a GPU takes its largest tiles, of which it wants one for each processor.
fn rows_for_large_tiles(context: &Context) -> usize {
    128 * if context.is_host() { 1 } else { context.device.backend().info().processors.max(2) }
}

/// Each format in turn, as far as the options' number of cases allows.
fn formats(context: &Context) -> impl Iterator<Item = WeightFormat> {
    let some = context.target.options.cases.div_ceil(4) as usize;
    // Going by sevens reaches them all, and a few are then of different kinds.
    let all = WeightFormat::ALL;
    (0..all.len()).map(|index| all[(2 + 7 * index) % all.len()]).take(some)
}

/// Counts around each multiple of a fragment and a tile, in tiles of each size. Half have aligned rows.
pub fn edges(context: &Context) -> Checked {
    let count = || one_of(&[0, 1, 15, 16, 17, 32, 33, 64, 65, 129]);
    let inputs = (Experts::any(), [count(), count()], chance(0.5), chance(0.5), chance(0.3));
    let inputs = inputs.prop_map(|(experts, counts, is_large, is_aligned, is_plain)| {
        let unit = if is_aligned { 8 } else { 1 };
        Experts {
            counts: counts.into(),
            spare_rows: if is_large { rows_for_large_tiles(context) } else { 0 },
            sizes: [experts.sizes[0] % 200, experts.sizes[1] % 80]
                .map(|size| (size + 1).next_multiple_of(unit)),
            formats: if is_plain { [WeightFormat::BF16; 3] } else { experts.formats },
            precision: if experts.precision == Precision::F32 {
                Precision::BF16
            } else {
                experts.precision
            },
            ..experts
        }
    });
    context.random_share(4, inputs, |experts| experts.check(context, Content::Exact))
}

/// gpt-oss's and Nemotron's rows, which end within a step, for experts with no row, one, and one past a fragment.
pub fn long_rows(context: &Context) -> Checked {
    let cases = formats(context).flat_map(|format| {
        [[2880, 8], [8, 1856]].map(|sizes| {
            // A K format has whole blocks of 256 in both directions, so a shorter row is as good.
            let sizes =
                if format.block_values() > 32 { sizes.map(|size| size / 6 + 1) } else { sizes };
            Experts::new(format, Precision::BF16, &[0, 1, 17], sizes, context.seed)
        })
    });
    each(cases, |experts| experts.check(context, Content::Exact))
}

/// More experts than a wave looks at in one go, of which few have rows.
pub fn many_experts(context: &Context) -> Checked {
    let rows = |expert| {
        [(3, 1), (127, 70), (128, 2), (130, 1), (391, 17)]
            .iter()
            .find(|it| it.0 == expert)
            .map_or(0, |it| it.1)
    };
    let counts: Vec<_> = (0..392).map(rows).collect();
    each([WeightFormat::BF16, WeightFormat::Mxfp4], |&format| {
        Experts::new(format, Precision::BF16, &counts, [72, 8], context.seed)
            .check(context, Content::Exact)
    })
}

/// A row has the same bits in tiles of every size.
pub fn any_tile(context: &Context) -> Checked {
    const ROWS: usize = 12;
    each(formats(context), |&format| {
        let experts = Experts::new(format, Precision::BF16, &[9, 1], [168, 40], context.seed);
        let output = |spare_rows| {
            let job = Experts { spare_rows, ..experts.clone() }.job_for(context, Content::Random);
            Checked::Ok(context.device.run(&job)?.get("output").select(0..ROWS))
        };
        let smallest = output(0)?;
        each([ROWS, rows_for_large_tiles(context)], |&spare_rows| {
            same("output", &output(spare_rows)?, &smallest, "the smallest tile")
        })
    })
}

/// Segments that overlap, descend or pass the last row give anything, but only in the output.
pub fn bad_segments(context: &Context) -> Checked {
    each(BAD_SEGMENTS, |&(offsets, counts)| {
        let experts =
            Experts::new(WeightFormat::Q8_0, Precision::BF16, &[5, 5, 7], [64, 32], context.seed);
        let words = |words: [i64; 3]| Tensor::from_integers((DType::I32, 1, 3), |_, i| words[i]);
        let job = experts.job_for(context, Content::Random);
        context
            .device
            .run(&job.input("offsets", words(offsets)).input("counts", words(counts)))
            .map(drop)
    })
}
