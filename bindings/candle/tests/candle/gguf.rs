//! Blocks over `QTensor`s, beside candle's own dequantisation and matmul.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;

use candle_core::quantized::GgmlDType::{self, *};
use candle_core::quantized::k_quants::BlockQ8_0;
use candle_core::quantized::{GgmlType, QStorage, QTensor, gguf_file};
use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_nn::ops::{sigmoid, softmax};
use moeity::{Activation, ExchangeSpec, MlpSpec, Precision, Router, Spec};
use moeity_candle::{MoeBlock, Workspace};
use moeity_formats::ModelConfig;

use crate::{on_three_ranks, says, values};

type Tensors = HashMap<String, Arc<QTensor>>;

const CPU: &Device = &Device::Cpu;
const EXPERTS: usize = 4;
const HIDDEN: usize = 64;
const INNER: usize = 96;

fn spec(experts: usize) -> Spec {
    Spec::new(experts, 2).router(Router::softmax())
}

fn block(tensors: &Tensors, mlp: MlpSpec) -> Result<MoeBlock> {
    Workspace::new(&spec(EXPERTS), CPU)?.gguf_block(1, tensors, mlp)
}

/// Values of at most `size`, which depend only on `seed`.
fn noise(seed: &str, shape: &[usize], size: f32) -> Tensor {
    let mut state = seed.bytes().fold(1_u32, |sum, it| sum.wrapping_mul(31) ^ u32::from(it));
    let next = |_| {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        size * (state as i32 as f32 / i32::MAX as f32)
    };
    Tensor::from_vec((0..shape.iter().product()).map(next).collect(), shape, CPU).unwrap()
}

fn entry(name: &str, dtype: GgmlDType, shape: &[usize]) -> (String, Arc<QTensor>) {
    let tensor = QTensor::quantize(&noise(name, shape, 0.25), dtype).unwrap();
    (format!("blk.1.{name}"), Arc::new(tensor))
}

fn plain() -> Tensors {
    Tensors::from([
        entry("ffn_gate_inp.weight", F32, &[EXPERTS, HIDDEN]),
        entry("ffn_gate_exps.weight", Q8_0, &[EXPERTS, INNER, HIDDEN]),
        entry("ffn_up_exps.weight", Q8_0, &[EXPERTS, INNER, HIDDEN]),
        entry("ffn_down_exps.weight", Q8_0, &[EXPERTS, HIDDEN, INNER]),
    ])
}

fn changed(without: &[&str], with: &[(String, Arc<QTensor>)]) -> Tensors {
    let mut tensors = plain();
    tensors.retain(|name, _| !without.iter().any(|part| name.contains(part)));
    tensors.extend(with.iter().cloned());
    tensors
}

/// Biases everywhere, a selection bias, and a gated shared expert of another width.
fn with_every_part() -> Tensors {
    let parts = [
        entry("ffn_gate_inp.bias", F32, &[EXPERTS]),
        entry("exp_probs_b.bias", F32, &[EXPERTS]),
        entry("ffn_gate_exps.bias", F32, &[EXPERTS, INNER]),
        entry("ffn_up_exps.bias", F32, &[EXPERTS, INNER]),
        entry("ffn_down_exps.bias", F32, &[EXPERTS, HIDDEN]),
        entry("ffn_gate_shexp.weight", Q4_0, &[32, HIDDEN]),
        entry("ffn_up_shexp.weight", F16, &[32, HIDDEN]),
        entry("ffn_down_shexp.weight", Q8_0, &[HIDDEN, 32]),
        entry("ffn_gate_inp_shexp.weight", F32, &[HIDDEN]),
    ];
    changed(&[], &parts)
}

/// The block in candle alone: every expert on every token, weighed by 0 unless it is chosen.
fn in_candle(tensors: &Tensors, x: &Tensor) -> Result<Tensor> {
    let get = |name: &str| Some(tensors.get(&format!("blk.1.{name}"))?.dequantize(CPU).unwrap());
    let linear = |name: &str, x: &Tensor| {
        let product = x.broadcast_matmul(&get(&format!("{name}.weight"))?.t().unwrap()).unwrap();
        Some(match get(&format!("{name}.bias")) {
            Some(bias) => product.broadcast_add(&bias.unsqueeze(D::Minus2).unwrap()).unwrap(),
            None => product,
        })
    };
    let mlp = |kind: &str| -> Result<Tensor> {
        let of = |name: &str, x: &Tensor| linear(&format!("ffn_{name}_{kind}"), x);
        let inner = match (of("gate_up", x), of("gate", x), of("up", x)) {
            (Some(both), ..) => candle_nn::ops::swiglu(&both),
            (_, Some(gate), up) => gate.silu()? * up.unwrap(),
            (.., up) => up.unwrap().relu()?.sqr(),
        };
        Ok(of("down", &inner?).unwrap())
    };
    let scores = softmax(&linear("ffn_gate_inp", x).unwrap(), 1)?;
    let biased =
        get("exp_probs_b.bias").map_or(Ok(scores.clone()), |it| scores.broadcast_add(&it))?;
    let second = biased.sort_last_dim(false)?.0.narrow(1, 1, 1)?;
    let weights = (biased.broadcast_ge(&second)?.to_dtype(DType::F32)? * scores)?;
    let routed = mlp("exps")?.broadcast_mul(&weights.t()?.unsqueeze(2)?)?.sum(0)?;
    let Some(gate) = get("ffn_gate_inp_shexp.weight") else { return Ok(routed) };
    routed + mlp("shexp")?.broadcast_mul(&sigmoid(&x.matmul(&gate.unsqueeze(1)?)?)?)?
}

/// The relative error of the worst row.
fn error(ours: &Tensor, theirs: &Tensor) -> Result<f32> {
    let lengths = |rows: &Tensor| rows.sqr()?.sum(1)?.sqrt();
    let errors = (lengths(&(ours - theirs)?)? / lengths(theirs)?)?;
    Ok(values(&errors).into_iter().map(f32::abs).max_by(f32::total_cmp).unwrap())
}

#[test]
fn every_type_matches_candle_in_every_precision() -> Result<()> {
    let (x, shape) = (noise("x", &[5, 256], 1.0), [2, 256, 256]);
    let workspace = Workspace::new(&spec(2), CPU)?;
    for [gate, up, down] in [[Q4K, Q5K, Q6K], [Q4_0, Q8_0, F32], [F16, Q4_0, F16], [BF16; 3]] {
        let tensors = Tensors::from([
            entry("ffn_gate_inp.weight", F32, &[2, 256]),
            entry("ffn_gate_exps.weight", gate, &shape),
            entry("ffn_up_exps.weight", up, &shape),
            entry("ffn_down_exps.weight", down, &shape),
        ]);
        let expected = in_candle(&tensors, &x)?;
        // The lower limits show that the precision is applied.
        for (precision, limits) in [
            (Precision::F32, 0.0..1e-5),
            (Precision::BF16, 1e-5..1e-2),
            (Precision::Int8, 1e-5..3e-2),
        ] {
            let block = workspace.gguf_block(1, &tensors, MlpSpec::new().precision(precision))?;
            let error = error(&block.forward(&x)?, &expected)?;
            assert!(limits.contains(&error), "{gate:?} {up:?} {down:?} in {precision}: {error}");
        }
    }
    Ok(())
}

#[test]
fn every_arrangement_of_a_block_matches_candle() -> Result<()> {
    let fused = entry("ffn_gate_up_exps.weight", Q4_0, &[EXPERTS, 2 * INNER, HIDDEN]);
    // Neither is a tensor of this block, so their type does not matter.
    let others = [
        entry("attn_q.weight", Q5_0, &[32, 32]),
        ("blk.11.ffn_up_exps.weight".to_owned(), entry("", Q5_0, &[32, 32]).1),
    ];
    let x = noise("x", &[9, HIDDEN], 1.0);
    for (case, tensors, activation) in [
        ("every part", with_every_part(), Activation::Silu),
        ("fused", changed(&["gate_exps", "up_exps"], &[fused]), Activation::Silu),
        ("ungated", changed(&["gate_exps"], &[]), Activation::ReluSquared),
        ("among others", changed(&[], &others), Activation::Silu),
    ] {
        let found = block(&tensors, MlpSpec::new().activation(activation))?.forward(&x)?;
        assert!(error(&found, &in_candle(&tensors, &x)?)? < 1e-5, "{case}");
    }
    Ok(())
}

#[test]
fn a_file_that_ggml_has_quantised_matches_transformers() -> Result<()> {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/experts/gguf_q4_k_m");
    let path = format!("{folder}/model.gguf");
    let (config, mut file) = (ModelConfig::read(&path).unwrap(), File::open(&path)?);
    let (content, mut tensors) = (gguf_file::Content::read(&mut file)?, Tensors::new());
    for name in content.tensor_infos.keys() {
        tensors.insert(name.clone(), Arc::new(content.tensor(&mut file, name, CPU)?));
    }
    let mlp = MlpSpec::new().activation(config.activation(1).unwrap());
    let block = Workspace::new(&config.spec, CPU)?.gguf_block(1, &tensors, mlp)?;
    drop(tensors);
    let case = candle_core::safetensors::load(format!("{folder}/case.safetensors"), CPU)?;
    let found = block.forward(&case["hidden"].to_dtype(DType::F32)?)?;
    assert!(error(&found, &case["output"])? < 1e-5);
    Ok(())
}

#[test]
fn ranks_have_the_bits_of_one_from_all_experts_or_only_their_own() -> Result<()> {
    let (all, x) = (with_every_part(), noise("x", &[3, 5, HIDDEN], 1.0));
    let mlp = MlpSpec::new().precision(Precision::Int8);
    let expected = block(&all, mlp)?.forward(&x)?;
    let exchange = ExchangeSpec::new(&spec(EXPERTS), 3, 5, HIDDEN, moeity::DType::F32);
    on_three_ranks(&exchange, |rank, workspace| {
        let (experts, mut own) = (exchange.experts_of(rank), all.clone());
        for (_, tensor) in own.iter_mut().filter(|(name, _)| name.contains("_exps.")) {
            let (bytes, mut shape) = (tensor.data()?, tensor.shape().dims().to_vec());
            let each = bytes.len() / EXPERTS;
            let part = &bytes[experts.start * each..experts.end * each];
            shape[0] = experts.len();
            let storage = QStorage::from_data(part.into(), CPU, tensor.dtype())?;
            *tensor = Arc::new(QTensor::new(storage, shape)?);
        }
        for tensors in [&all, &own] {
            let found = workspace.gguf_block(1, tensors, mlp)?.forward(&x.get(rank)?)?;
            assert_eq!(values(&found), values(&expected.get(rank)?));
        }
        Ok(())
    })
}

#[test]
fn a_rank_may_have_no_expert() -> Result<()> {
    let mut all = Tensors::from([entry("ffn_gate_inp.weight", F32, &[2, 32])]);
    let mut none = all.clone();
    for name in ["gate", "up", "down"] {
        let (name, stack) = entry(&format!("ffn_{name}_exps.weight"), Q8_0, &[2, 32, 32]);
        let empty = QTensor::new(QStorage::Cpu(Q8_0.cpu_zeros(0)), (0, 32, 32))?;
        none.insert(name.clone(), Arc::new(empty));
        all.insert(name, stack);
    }
    let x = noise("x", &[3, 32], 1.0);
    let expected = in_candle(&all, &x)?;
    let exchange = ExchangeSpec::new(&spec(2), 3, 3, 32, moeity::DType::F32);
    on_three_ranks(&exchange, |rank, workspace| {
        let least = if exchange.experts_of(rank).is_empty() { &none } else { &all };
        for tensors in [&all, least] {
            let found = workspace.gguf_block(1, tensors, MlpSpec::new())?.forward(&x)?;
            assert!(error(&found, &expected)? < 1e-5);
        }
        Ok(())
    })
}

/// Zeros in the type and shape of `like`, and where they lie.
fn zeros<T: GgmlType + 'static>(like: &QTensor) -> (Arc<QTensor>, *mut u8) {
    let mut blocks = vec![T::zeros(); like.shape().elem_count() / T::BLCK_SIZE];
    let start = blocks.as_mut_ptr().cast::<u8>();
    start.expose_provenance();
    (Arc::new(QTensor::new(QStorage::Cpu(Box::new(blocks)), like.shape()).unwrap()), start)
}

#[test]
fn a_block_reads_the_tensors_own_memory_and_keeps_it_alive() -> Result<()> {
    let (real, x) = (plain(), noise("x", &[3, HIDDEN], 1.0));
    let (mut blank, mut starts) = (Tensors::new(), Vec::new());
    for (name, like) in &real {
        let make = if like.dtype() == F32 { zeros::<f32> } else { zeros::<BlockQ8_0> };
        let (tensor, start) = make(like);
        blank.insert(name.clone(), tensor);
        starts.push((start, like.data()?));
    }
    let block = block(&blank, MlpSpec::new())?;
    let watched = Vec::from_iter(blank.into_values().map(|it| Arc::downgrade(&it)));
    assert!(watched.iter().all(|it| it.strong_count() == 1));
    assert!(values(&block.forward(&x)?).iter().all(|&it| it == 0.0));

    for (start, bytes) in starts {
        // SAFETY: the block keeps the memory, which has this size, and nothing is reading it.
        unsafe { start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }
    assert!(error(&block.forward(&x)?, &in_candle(&real, &x)?)? < 1e-5);
    drop(block);
    assert!(watched.iter().all(|it| it.strong_count() == 0));
    Ok(())
}

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

/// Counts the bytes that each thread asks for, since other tests run at the same time.
struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work, and the counter does not allocate.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

#[test]
fn making_and_running_a_block_allocates_far_less_than_one_of_its_tensors() -> Result<()> {
    let (experts, size) = (256, 256);
    let mut tensors = Tensors::from([entry("ffn_gate_inp.weight", F32, &[experts, size])]);
    let before = ALLOCATED.get();
    for name in ["gate", "up", "down"] {
        let storage = QStorage::Cpu(Q4K.cpu_zeros(experts * size * size));
        let tensor = QTensor::new(storage, (experts, size, size))?;
        tensors.insert(format!("blk.1.ffn_{name}_exps.weight"), Arc::new(tensor));
    }
    let one_tensor = tensors["blk.1.ffn_up_exps.weight"].storage_size_in_bytes();
    assert!(ALLOCATED.get() - before >= 3 * one_tensor, "the counter must see candle's memory");

    let (workspace, x) = (Workspace::new(&spec(experts), CPU)?, noise("x", &[1, size], 1.0));
    let (before, mlp) = (ALLOCATED.get(), MlpSpec::new().precision(Precision::Int8));
    workspace.gguf_block(1, &tensors, mlp)?.forward(&x)?;
    let allocated = ALLOCATED.get() - before;
    assert!(allocated < one_tensor / 4, "{allocated} bytes, beside {one_tensor}");
    Ok(())
}

#[test]
fn every_type_that_cannot_be_run_is_refused_by_name() -> Result<()> {
    let names = ["Q4_1", "Q5_0", "Q5_1", "Q8_1", "Q2_K", "Q3_K", "Q8_K"];
    for (dtype, name) in [Q4_1, Q5_0, Q5_1, Q8_1, Q2K, Q3K, Q8K].into_iter().zip(names) {
        let storage = QStorage::Cpu(dtype.cpu_zeros(EXPERTS * HIDDEN * 256));
        let down = Arc::new(QTensor::new(storage, (EXPERTS, HIDDEN, 256))?);
        let tensors = changed(&[], &[("blk.1.ffn_down_exps.weight".to_owned(), down)]);
        let cause = format!("`blk.1.ffn_down_exps.weight` of type {name}; only");
        says(block(&tensors, MlpSpec::new()), &cause);
    }
    Ok(())
}

#[test]
fn a_missing_misshapen_or_unused_tensor_is_refused_by_name() -> Result<()> {
    for name in ["gate_inp", "gate_exps", "up_exps", "down_exps"] {
        let cause = format!("has no `blk.1.ffn_{name}.weight`");
        says(block(&changed(&[name], &[]), MlpSpec::new()), &cause);
    }
    let short = QTensor::new(QStorage::Cpu(Q8_0.cpu_zeros(32)), (EXPERTS, INNER, HIDDEN))?;
    for (tensor, cause) in [
        (("blk.1.ffn_up_exps.weight".to_owned(), Arc::new(short)), "up_exps.weight` with 34 bytes"),
        (entry("ffn_gate_inp.weight", Q8_0, &[4, 64]), "inp.weight` of type Q8_0, not of floats"),
        (entry("ffn_gate_inp.weight", F32, &[5, 64]), "of shape [5, 64], expected [4, 64]"),
        (entry("ffn_down_exps.weight", Q8_0, &[3, 64, 96]), "[3, 64, 96], expected [4, 64, 96]"),
        (entry("ffn_up_exps.weight", Q8_0, &[4, 64, 96]), "[4, 64, 96], expected [4, 96, 64]"),
        (entry("exp_probs_b", F32, &[3]), "`blk.1.exp_probs_b` of shape [3], expected [4]"),
        (entry("ffn_up_shexp.weight", F32, &[32, 64]), "has no `blk.1.ffn_down_shexp.weight`"),
        (entry("ffn_down_exps.scale", F32, &[4]), "`blk.1.ffn_down_exps.scale`, a tensor of"),
    ] {
        says(block(&changed(&[], &[tensor]), MlpSpec::new()), cause);
    }
    for limited in [Activation::CappedSilu { limit: 7.0 }, Activation::ClampedSilu { limit: 7.0 }] {
        let spec = MlpSpec::new().activation(limited);
        says(block(&with_every_part(), spec), "shared expert has a limit of its own");
    }
    Ok(())
}
