//! NVIDIA's code of the tiled GEMM, run and counted by the PTX interpreter behind the libcuda double,
//! which `.ci/steps/ptx` puts in place. With `--nocapture` it prints a table in Markdown.

use std::sync::Mutex;

use fastrand::Rng;
use moeity::DType::{BF16, F32, I32, U8};
use moeity::backend::{Lanes, Simulator};
use moeity::{
    Buffer, DType, Forward, GatedMlp, Layer, Layout, MlpSpec, MlpWeights, Precision, Result, Spec,
    View, Weight, WeightFormat,
};
use moeity_double_model::Counted;
use moeity_gpu::SharedLibrary;

const EXPERTS: usize = 2;
/// Both the hidden and the intermediate size.
const WIDTH: usize = 512;
/// The outputs of all experts' gate, up and down.
const OUTPUTS: usize = 3 * EXPERTS * WIDTH;
/// Rows an expert.
const BATCHES: [usize; 6] = [1, 8, 16, 17, 64, 256];

/// A type, rows and columns.
type Shape = (DType, usize, usize);

/// The codes and the scales of all matrices, one above another, with the groups of real checkpoints.
fn shapes(format: WeightFormat) -> [Shape; 2] {
    let (none, nibbles) = ((U8, 0, 0), (U8, OUTPUTS, WIDTH / 2));
    match (format, format.float_type()) {
        (_, Some(dtype)) => [(dtype, OUTPUTS, WIDTH), none],
        (WeightFormat::Fp8, _) => {
            [(DType::F8E4M3Fn, OUTPUTS, WIDTH), (F32, OUTPUTS / 128, WIDTH / 128)]
        }
        (WeightFormat::Mxfp4, _) => [nibbles, (U8, OUTPUTS, WIDTH / 32)],
        (WeightFormat::Nvfp4, _) => [nibbles, (DType::F8E4M3Fn, OUTPUTS, WIDTH / 16)],
        (WeightFormat::Int4, _) => [(I32, OUTPUTS, WIDTH / 8), (BF16, OUTPUTS, WIDTH / 32)],
        _ => [(U8, OUTPUTS, WIDTH / format.block_values() * format.block_bytes()), none],
    }
}

fn bytes((dtype, rows, cols): Shape) -> usize {
    dtype.size() * rows * cols
}

/// Codes are random, since a table in shared memory would conflict by them. Every value is moderate,
/// which the interpreter multiplies fastest.
fn contents(format: WeightFormat) -> Vec<u8> {
    let ([codes, scales], mut rng) = (shapes(format), Rng::with_seed(1));
    let code = |at: usize| match format {
        _ if format.float_type().is_some() && (at + 1).is_multiple_of(format.block_bytes()) => {
            rng.u8(..) & 0x80 | 0x3c
        }
        WeightFormat::GgufMxfp4 if at.is_multiple_of(format.block_bytes()) => 0x78,
        _ => rng.u8(..) & 0xbf,
    };
    let scale = if format == WeightFormat::Mxfp4 { 0x78 } else { 0x3c };
    (0..bytes(codes)).map(code).chain(vec![scale; bytes(scales)]).collect()
}

fn experts(format: WeightFormat, all: View<'_>) -> Result<Vec<MlpWeights<'_>>> {
    let [codes, scales] = shapes(format);
    let matrix = |index: usize| -> Result<_> {
        let part = |start: usize, shape @ (dtype, rows, cols): Shape| {
            let (size, rows) = (bytes(shape) / (3 * EXPERTS), rows / (3 * EXPERTS));
            all.slice_cols(start + index * size..start + (index + 1) * size)?
                .reshape(dtype, rows, cols)
        };
        let (codes, scales) = (part(0, codes)?, part(bytes(codes), scales));
        Ok(match format {
            _ if format.float_type().is_some() => Weight::float(codes),
            WeightFormat::Fp8 => Weight::fp8(codes, scales?, [128, 128]),
            WeightFormat::Mxfp4 => Weight::mxfp4(codes, scales?),
            WeightFormat::Nvfp4 => Weight::nvfp4(codes, scales?, 1.0),
            WeightFormat::Int4 => Weight::int4(codes, scales?, None),
            _ => Weight::gguf(format, codes),
        })
    };
    let expert =
        |at| Ok(MlpWeights::gated(matrix(3 * at)?, matrix(3 * at + 1)?, matrix(3 * at + 2)?));
    (0..EXPERTS).map(expert).collect()
}

/// The output of a layer in which each token takes every expert.
fn pass(format: WeightFormat, weights: &Buffer, tokens: usize) -> Result<Vec<u8>> {
    let stream = weights.stream();
    let all = weights.view(U8, 1, weights.bytes())?;
    let largest = (BF16, tokens, WIDTH);
    let mut layer =
        Layer::without_router(stream, &Spec::new(EXPERTS, EXPERTS), Layout::sorted(), largest)?;
    let spec = MlpSpec::new().precision(Precision::BF16);
    let mut mlp = GatedMlp::with_spec(stream, &experts(format, all)?, spec, layer.max_rows()?)?;

    let mut rng = Rng::with_seed(2);
    // Either sign, from 1/128 to 1/8.
    let input = Vec::from_iter(
        (0..tokens * WIDTH).flat_map(|_| (0x3c00 | rng.u16(..) & 0x81ff).to_le_bytes()),
    );
    let input = Buffer::from_slice(stream, &input)?;
    let ids = Buffer::from_slice(stream, &Vec::from_iter(0..EXPERTS as i32).repeat(tokens))?;
    let shares = Buffer::from_slice(stream, &vec![1.0_f32; tokens * EXPERTS])?;
    let mut output = Buffer::new(stream, bytes(largest))?;
    let pass = Forward::with_routes(
        input.view(BF16, tokens, WIDTH)?,
        ids.view(I32, tokens, EXPERTS)?,
        shares.view(F32, tokens, EXPERTS)?,
        output.view_mut(BF16, tokens, WIDTH)?,
    );
    layer.forward(stream, pass, &mut mlp)?;
    output.to_vec()
}

/// Counts a [`pass`], with loads only from `weights`.
fn count(format: WeightFormat, weights: &Buffer, tokens: usize) -> Result<Counted> {
    let path = std::env::var_os("MOEITY_NVRTC").expect("the double is in place");
    let double = SharedLibrary::open(path.as_ref()).unwrap();
    // SAFETY: those are their types.
    let (begin, end) = unsafe {
        (
            double.function::<extern "C" fn(usize, usize)>("moeity_double_begin_counting").unwrap(),
            double.function::<extern "C" fn() -> Counted>("moeity_double_end_counting").unwrap(),
        )
    };
    let start = weights.view(U8, 1, 1)?.address() as usize;
    begin(start, start + weights.bytes());
    pass(format, weights, tokens)?;
    Ok(end())
}

/// The double counts for the whole process, so the tests take turns.
static TURN: Mutex<()> = Mutex::new(());

/// From sm_90 on. Earlier cards add products by another rule.
#[test]
#[ignore = "needs the libcuda double and NVRTC; .ci/steps/ptx runs it"]
fn the_bytes_are_the_simulators() -> Result<()> {
    let _turn = TURN.lock();
    let (card, simulator) = (moeity::backend::cuda(0)?, Simulator::new(Lanes::ThirtyTwo).backend());
    for (&format, &tokens) in WeightFormat::ALL.iter().zip([3, 17].iter().cycle()) {
        let [found, expected] = [&card, &simulator].map(|backend| {
            pass(format, &Buffer::from_slice(&backend.stream()?, &contents(format))?, tokens)
        });
        let (found, expected) = (found?, expected?);
        assert!(found == expected, "{format} differs");
        assert!(
            found[..2 * WIDTH] != found[2 * WIDTH..4 * WIDTH],
            "{format} gives all tokens one row"
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs the libcuda double and NVRTC; .ci/steps/ptx runs it"]
fn weights_are_read_once_and_no_banks_conflict() -> Result<()> {
    let _turn = TURN.lock();
    let (stream, mut misses) = (moeity::backend::cuda(0)?.stream()?, Vec::new());
    println!(
        "| Format | Rows an expert | Main loop's warp instructions for each `mma` \
         | For each byte of weights | Times that weights are read | In 16-byte accesses |\n\
         |---|---|---|---|---|---|"
    );
    for &format in WeightFormat::ALL {
        let weights = Buffer::from_slice(&stream, &contents(format))?;
        for rows in BATCHES {
            let Counted { all, main_loop } = count(format, &weights, rows)?;
            let (stored, loaded) = (weights.bytes() as f64, all.loaded.iter().sum::<u64>() as f64);
            let (instructions, times) = (main_loop.instructions as f64, loaded / stored);
            println!(
                "| {format} | {rows} | {:.1} | {:.3} | {times:.2} | {:.0}% |",
                instructions / main_loop.products as f64,
                instructions / stored,
                100.0 * all.loaded[4] as f64 / loaded,
            );
            // One `mma` has 16 x 16 weights and 8 rows. A last step may stand outside the loop.
            let needed = (OUTPUTS * WIDTH / 256 * rows.div_ceil(8)) as u64;
            for (holds, what) in [
                (2 * main_loop.products >= needed, "few products in the main loop"),
                (main_loop.bank_conflicts == 0, "bank conflicts in the main loop"),
                (times >= 1.0, "weights that are not read"),
                (times <= 1.05 || rows > 64, "weights that are read again"),
            ] {
                misses.extend((!holds).then(|| format!("{format}, {rows} rows: {what}")));
            }
        }
    }
    assert!(misses.is_empty(), "{}", misses.join("\n"));
    Ok(())
}
