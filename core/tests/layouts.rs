//! The examples of `docs/layouts.md`, read from that page and run on the reference.

use std::collections::BTreeMap;
use std::fmt::Display;

use moeity_core::{
    Arrangement, Layout, Moe, Permute, Result, ScaleLayout, Sort, Spec, Status, View, ViewMut,
    reference,
};

const IDS: [i32; 8] = [2, 0, 0, 3, 0, 2, -1, -1];
const WEIGHTS: [f32; 8] = [0.75, 0.25, 0.6, 0.4, 0.9, 0.1, 0.0, 0.0];
const TOKENS: &[u8; 4] = b"abcd";
const MAP: [i32; 4] = [-1, -1, 0, 1];

fn page() -> String {
    std::fs::read_to_string("../docs/layouts.md").unwrap()
}

fn words(values: impl IntoIterator<Item = impl Display>) -> String {
    Vec::from_iter(values.into_iter().map(|value| value.to_string())).join(" ")
}

/// The lines, each a name and its values, of the block that starts with `title`.
fn example(title: &str) -> Vec<(String, String)> {
    let page = page();
    let mut blocks = page.split("```text").skip(1).map(|block| block.trim_start().lines());
    let block = blocks.find_map(|mut lines| (lines.next() == Some(title)).then_some(lines));
    let lines = block.unwrap_or_else(|| panic!("the page has no example of {title}"));
    let entry = |line: &str| {
        let (name, values) = line.split_once(' ').unwrap();
        (name.to_owned(), words(values.split_whitespace().filter(|&word| word != "|")))
    };
    lines.take_while(|&line| line != "```").map(entry).collect()
}

/// Everything that the layout can give, as the page writes it.
fn outputs(layout: Layout, map: Option<&[i32]>) -> Result<BTreeMap<&'static str, String>> {
    let spec = if map.is_some() { Spec::new(4, 2).local_experts(2) } else { Spec::new(4, 2) };
    let moe = Moe::plan(&reference::backend(), &spec)?;
    let stream = moe.backend().stream()?;
    let (rows, experts) = (layout.rows(&spec, 4)?, layout.experts(&spec));
    let totals = if layout.packed_indices { 2 } else { 1 };
    let [
        mut indices,
        mut positions,
        mut offsets,
        mut counts,
        mut row_experts,
        mut blocks,
        mut total,
    ] = [rows, 8, experts + 1, experts, rows, layout.blocks(&spec, 4)?, totals]
        .map(|len| vec![i32::MIN; len]);
    let (mut row_weights, mut status) = (vec![f32::NAN; rows], Status::new(&stream)?);

    let mut sort = Sort::new(layout)
        .indices(ViewMut::vector(&mut indices))
        .positions(ViewMut::vector(&mut positions))
        .offsets(ViewMut::vector(&mut offsets))
        .counts(ViewMut::vector(&mut counts))
        .row_experts(ViewMut::vector(&mut row_experts))
        .row_weights(ViewMut::vector(&mut row_weights))
        .total(ViewMut::vector(&mut total))
        .status(&status);
    if let Arrangement::Blocks(_) = layout.arrangement {
        sort = sort.block_experts(ViewMut::vector(&mut blocks));
    }
    if let Some(map) = map {
        sort = sort.expert_map(View::vector(map));
    }
    moe.sort(&stream, View::new(&IDS, 4, 2)?, Some(View::new(&WEIGHTS, 4, 2)?), sort)?;
    let mut moved = vec![b'.'; rows];
    let (input, output) = (View::new(TOKENS, 4, 1)?, ViewMut::new(&mut moved, rows, 1)?);
    moe.permute(&stream, Permute::new(input, View::new(&positions, 4, 2)?, output))?;

    let index = |index: i32| match layout.packed_indices {
        true => format!("{}:{}", index >> 24, index & 0xff_ffff),
        false => index.to_string(),
    };
    Ok(BTreeMap::from([
        ("indices", words(indices.into_iter().map(index))),
        ("positions", words(positions)),
        ("offsets", words(offsets)),
        ("counts", words(counts)),
        ("row_experts", words(row_experts)),
        ("block_experts", words(blocks)),
        ("row_weights", words(row_weights)),
        ("total", words(total)),
        ("permuted", words(moved.into_iter().map(char::from))),
        ("status", status.take()?.to_string()),
    ]))
}

#[test]
fn the_page_has_this_batch() {
    let batch = [
        ("token", words(TOKENS.map(char::from))),
        ("assignment", words(0..8)),
        ("ids", words(IDS)),
        ("weights", words(WEIGHTS)),
    ];
    assert_eq!(example("Spec::new(4, 2)"), batch.map(|(name, values)| (name.to_owned(), values)));
}

#[test]
fn every_example_is_what_the_reference_gives() -> Result<()> {
    let map = Some(&MAP[..]);
    let examples = [
        ("Layout::sorted()", Layout::sorted(), None),
        ("Layout::aligned(2)", Layout::aligned(2), None),
        ("Layout::aiter(2)", Layout::aiter(2), None),
        ("Layout::contiguous(2)", Layout::contiguous(2), None),
        ("Layout::masked(3)", Layout::masked(3), None),
        ("Layout::masked(2)", Layout::masked(2), None),
        ("Layout::aligned(2), map -1 -1 0 1", Layout::aligned(2), map),
        ("Layout::aligned(2).keep_remote(), map -1 -1 0 1", Layout::aligned(2).keep_remote(), map),
    ];
    assert_eq!(page().matches("```text").count(), 1 + examples.len(), "an example is unchecked");
    for (title, layout, map) in examples {
        let (found, stated) = (outputs(layout, map)?, example(title));
        assert!(stated.len() >= 3, "{title}");
        for (name, values) in stated {
            assert_eq!(found[name.as_str()], values, "{name} of {title}");
        }
    }
    Ok(())
}

#[test]
fn the_scales_have_the_stated_shapes() {
    use ScaleLayout::*;
    let page = page();
    for layout in [RowMajor, ColumnMajor, Ue8m0RowMajor, Ue8m0ColumnMajor] {
        let row = page.lines().find(|line| line.starts_with(&format!("| `{layout:?}` |"))).unwrap();
        let (dtype, rows, cols) = layout.shape(10, 2880);
        assert!(row.contains(&format!("| {dtype} [{rows}, {cols}] |")), "{row}");
    }
}

/// Engines size these arrays by their own formulas.
#[test]
fn lengths_are_the_engines() -> Result<()> {
    for (experts, top_k) in [(8, 2), (60, 4), (257, 9)] {
        let spec = Spec::new(experts, top_k);
        for (tokens, block) in [1, 3, 100].into_iter().flat_map(|t| [1, 16, 48].map(|b| (t, b))) {
            let n = tokens * top_k;
            let vllm = (n + experts * (block - 1)).min(n * block);
            assert_eq!(Layout::aligned(block).rows(&spec, tokens)?, vllm);
            assert_eq!(Layout::aligned(block).blocks(&spec, tokens)?, vllm.div_ceil(block));
            assert_eq!(Layout::aiter(block).rows(&spec, tokens)?, n + experts * block - top_k);
            assert_eq!(Layout::contiguous(block).rows(&spec, tokens)?, vllm / block * block);
            assert_eq!(Layout::masked(block).rows(&spec, tokens)?, experts * block);
        }
    }
    Ok(())
}
