//! The stages and the block, on the CPU and on a GPU if the build and the machine have one.

mod families;
mod gguf;

use std::collections::HashMap;
use std::sync::{Barrier, Mutex};

use candle_core::{D, DType, Device, Module, Result, Tensor, Var};
use candle_nn::VarBuilder;
use moeity::{ExchangeSpec, Layout, Router, Spec};
use moeity_candle::{Moe, MoeBlock, Workspace};
use moeity_formats::ModelConfig;

const MODELS: [&str; 7] =
    ["deepseek_v3", "glm4_moe", "granitemoe", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe"];

fn device() -> Device {
    Device::cuda_if_available(0).unwrap()
}

/// A model's spec, the builder at its layer 1's block, and that block's input and output in f32.
fn model(name: &str, device: &Device) -> (Spec, VarBuilder<'static>, Tensor, Tensor) {
    let folder = format!("{}/../../tests/data/checkpoints/{name}", env!("CARGO_MANIFEST_DIR"));
    let mut tensors = HashMap::new();
    for file in moeity_formats::Checkpoint::open(&folder).unwrap().weight_files().unwrap() {
        tensors.extend(candle_core::safetensors::load(file, device).unwrap());
    }
    let module = if tensors.keys().any(|name| name.contains("block_sparse_moe")) {
        "block_sparse_moe"
    } else {
        "mlp"
    };
    let vb = VarBuilder::from_tensors(tensors, DType::BF16, device).pp("model.layers.1").pp(module);
    let case =
        candle_core::safetensors::load(format!("{folder}/case.safetensors"), device).unwrap();
    (
        ModelConfig::read(folder).unwrap().spec,
        vb,
        case["hidden"].to_dtype(DType::F32).unwrap(),
        case["output"].clone(),
    )
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

fn distance(ours: &Tensor, theirs: &Tensor) -> f32 {
    values(ours)
        .iter()
        .zip(values(theirs))
        .map(|(a, b)| (a - b).abs())
        .max_by(f32::total_cmp)
        .unwrap()
}

fn says<T>(result: Result<T>, cause: &str) {
    let error = result.err().expect(cause).to_string();
    assert!(error.contains(cause), "{error}");
}

/// Runs `serve` for each of three ranks, on a thread of its own.
fn on_three_ranks(
    exchange: &ExchangeSpec,
    serve: impl Fn(usize, &Workspace) -> Result<()> + Sync,
) -> Result<()> {
    let (addresses, together) = (Mutex::new(vec![Vec::new(); 3]), Barrier::new(3));
    let start = |rank: usize| {
        let workspace = Workspace::parallel(exchange, rank, &Device::Cpu, |ours| {
            addresses.lock().unwrap()[rank] = ours.to_vec();
            together.wait();
            Ok(addresses.lock().unwrap().clone())
        })?;
        serve(rank, &workspace)?;
        workspace.synchronize()
    };
    std::thread::scope(|scope| {
        [0, 1, 2]
            .map(|rank| scope.spawn(move || start(rank)))
            .into_iter()
            .try_for_each(|it| it.join().unwrap())
    })
}

#[test]
fn every_models_block_matches_transformers_at_any_batch_shape() -> Result<()> {
    for name in MODELS {
        let (spec, vb, hidden, expected) = model(name, &device());
        let block = MoeBlock::new(&spec, vb)?;
        let one = block.forward(&hidden.narrow(0, 2, 1)?)?;
        let all = block.forward(&hidden)?;
        assert!(distance(&all, &expected) < 1e-4, "{name}");
        assert_eq!(values(&one), values(&all.get(2)?));
        let grown = block.forward(&hidden.unsqueeze(0)?.repeat((3, 1, 1))?.transpose(0, 1)?)?;
        assert_eq!(grown.dims(), [33, 3, 64]);
        assert_eq!(values(&grown.narrow(1, 2, 1)?), values(&all));
        assert_eq!(block.forward(&hidden.to_dtype(DType::BF16)?)?.dtype(), DType::BF16);
    }
    Ok(())
}

#[test]
fn three_ranks_have_the_bits_of_one_and_record_every_row() -> Result<()> {
    let (spec, vb, hidden, _) = model("deepseek_v3", &Device::Cpu);
    let expected = MoeBlock::new(&spec, vb.clone())?.forward(&hidden)?;
    let exchange = ExchangeSpec::new(&spec, 3, 11, 64, moeity::DType::F32).capacity(10);
    on_three_ranks(&exchange, |rank, workspace| {
        workspace.start_recording(2)?;
        let output =
            workspace.block(1, vb.clone())?.forward(&hidden.narrow(0, 11 * rank, 11)?)?;
        assert_eq!(values(&output), values(&expected.narrow(0, 11 * rank, 11)?));
        let rows = workspace.recording()?.totals.logical;
        assert_eq!(rows[spec.experts..].iter().sum::<u64>(), 11 * spec.top_k as u64);
        Ok(())
    })
}

#[test]
fn the_stages_around_candles_own_gemm_match_candles_own_routing() -> Result<()> {
    let (device, spec) = (device(), Spec::new(8, 2).router(Router::softmax()));
    let moe = Moe::new(&spec, &device)?;
    let wave = |len: u32, shape: &[usize]| {
        (Tensor::arange(0., len as f32, &device)?.sqr()? * 0.37)?.sin()?.reshape(shape)
    };
    // Columns of a wider tensor, from an offset.
    let (logits, hidden) = (wave(60, &[5, 12])?.narrow(1, 3, 8)?, wave(20, &[5, 4])?);
    let (ids, weights) = moe.route(&logits, None)?;
    let (scores, order) =
        candle_nn::ops::softmax(&logits.contiguous()?, D::Minus1)?.sort_last_dim(false)?;
    assert_eq!(ids.to_vec2::<u32>()?, order.narrow(1, 0, 2)?.to_vec2::<u32>()?);
    assert!(distance(&weights, &scores.narrow(1, 0, 2)?) < 1e-6);

    // Expert e multiplies by e.
    let sorted = moe.sort(&ids, Layout::sorted())?;
    let rows = moe
        .permute(&hidden, &weights, &sorted)?
        .broadcast_mul(&sorted.row_experts.to_dtype(DType::F32)?.unsqueeze(1)?)?;
    let factors = (ids.to_dtype(DType::F32)? * &weights)?.sum_keepdim(1)?;
    assert!(
        distance(
            &moe.combine(&rows, &ids, &weights, Some(&sorted))?,
            &hidden.broadcast_mul(&factors)?
        ) < 1e-5
    );
    let by_slot = rows.index_select(&sorted.positions.flatten_all()?, 0)?;
    assert!(
        distance(&moe.combine(&by_slot, &ids, &weights, None)?, &hidden.broadcast_mul(&factors)?)
            < 1e-5
    );
    assert_eq!(sorted.counts.sum_all()?.to_scalar::<u32>()?, 10);
    Ok(())
}

#[test]
fn what_does_not_fit_is_refused_by_name() -> Result<()> {
    let device = device();
    let moe = Moe::new(&Spec::new(4, 2).router(Router::softmax()), &device)?;
    let logits = Tensor::zeros((4, 4), DType::F32, &device)?;
    says(moe.route(&logits.t()?, None), "`logits` has strides");
    says(moe.route(&logits.to_dtype(DType::F64)?, None), "`logits` has type F64");
    says(moe.route(&logits.to_dtype(DType::U32)?, None), "`logits` has type u32");
    says(moe.route(&logits, Some(&logits)), "`bias` has shape");
    says(moe.route(Var::from_tensor(&logits)?.as_tensor(), None), "`logits` needs gradients");
    let (spec, vb, hidden, _) = model("granitemoe", &device);
    says(MoeBlock::new(&spec, vb.pp("absent")), "has no router");
    says(
        MoeBlock::new(&Spec::new(3, 2).router(Router::softmax()), vb.clone()),
        "not those of 3 experts",
    );
    let block = MoeBlock::new(&spec, vb)?;
    says(block.forward(&hidden.narrow(1, 0, 8)?), "`gate` has shape");
    says(block.forward(&hidden.to_dtype(DType::U32)?), "`hidden` has type U32");
    Ok(())
}
