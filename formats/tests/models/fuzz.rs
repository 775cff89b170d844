//! Seeded damage to a GGUF header. `MOEITY_FUZZ_ROUNDS` makes it longer.

use fastrand::Rng;
use moeity_formats::Error;

use crate::gguf_file::*;
use crate::support::output;

/// Sizes at the edges of types, of blocks and of the sample's own shapes.
const NUMBERS: [u64; 12] =
    [0, 1, 2, 8, 9, 32, 64, 256, 1 << 31, u32::MAX as u64, 1 << 62, u64::MAX];

fn damage(bytes: &mut Vec<u8>, header: usize, rng: &mut Rng) {
    let at = rng.usize(..header);
    let number = NUMBERS[rng.usize(..NUMBERS.len())].to_le_bytes();
    match rng.u8(0..10) {
        0..3 => bytes[at] ^= 1 << rng.u8(0..8),
        3..8 => {
            let length = [1, 4, 8][rng.usize(..3)];
            bytes[at..][..length].copy_from_slice(&number[..length]);
        }
        8 => drop(bytes.drain(at..at + rng.usize(1..9))),
        _ => bytes.truncate(rng.usize(header + 16..=bytes.len().max(header + 16))),
    }
}

#[test]
fn a_damaged_gguf_file_is_refused_or_runs() {
    let sample = File::new("deepseek2")
        .set("tokenizer.tokens", vec!["a", "bc"])
        .set("general.alignment", 32)
        .set("expert_gating_func", 2)
        .set("expert_group_count", 2)
        .set("expert_group_used_count", 1)
        .set("expert_weights_scale", 2.5)
        .set("expert_weights_norm", true)
        .set("leading_dense_block_count", 1)
        .set("swiglu_clamp_exp", vec![0.0; 4])
        .tensor("exp_probs_b.bias", F32, &[4])
        .tensor("ffn_gate_shexp.weight", Q8_0, &[32, 64])
        .tensor("ffn_up_shexp.weight", F32, &[32, 64])
        .tensor("ffn_down_shexp.weight", Q8_0, &[64, 32]);
    let (header, sample) = sample.header_and_bytes();
    let rounds = std::env::var("MOEITY_FUZZ_ROUNDS").map_or(3000, |it| it.parse().unwrap());
    let mut readable = 0;
    for seed in 0..rounds {
        println!("seed {seed}");
        let (mut bytes, mut rng) = (sample.clone(), Rng::with_seed(seed));
        (0..rng.usize(1..=2)).for_each(|_| damage(&mut bytes, header, &mut rng));
        match block_of(&bytes) {
            Err(error) => assert!(matches!(error, Error::Input { .. }), "{error}"),
            Ok(block) => {
                readable += 1;
                for expert in block.experts.last().into_iter().chain(&block.shared) {
                    output(expert, block.gate.cols());
                }
            }
        }
    }
    assert!((1..rounds).contains(&readable), "{readable} of {rounds}");
}
