//! Numbers that the launch plans and the device source share. The C++ is generated from them.

use std::fmt::Write;

use moeity_core::ops::{Delivery, FAILED, MISPLACED, header, record, report, stamp};
use moeity_core::{DType, Faults, Score, fp8, limits, math};

/// Threads that do arithmetic together.
pub(crate) const TEAM: usize = math::PARTIAL_SUMS;
/// An absent index.
pub(crate) const NONE: u32 = u32::MAX;
/// Words that `block_scan` needs: one for each team of the largest block.
pub(crate) const SCAN_SPARE: usize = 32;
/// Loads that a lane has in flight while it copies a row.
pub(crate) const COPY_DEPTH: usize = 4;
/// The size of an item in a wave's list of rows, in shared memory.
pub(crate) const ITEM_BYTES: usize = 16;
/// The size of one slot's destination in shared memory.
pub(crate) const DESTINATION_BYTES: usize = 40;
/// Input rows that share one pass over the weights.
pub(crate) const TILE_ROWS: usize = 4;
/// The weights that a block brings to the matrix cores in one step.
pub(crate) const STAGE_WEIGHTS: usize = 8192;

pub(crate) fn type_code(dtype: DType) -> u32 {
    dtype as u32
}

pub(crate) fn score_code(score: Score) -> u32 {
    match score {
        Score::Softmax => 0,
        Score::Sigmoid => 1,
        Score::SqrtSoftplus => 2,
        _ => 3,
    }
}

pub(crate) fn declarations() -> String {
    let integers = [
        ("TEAM", TEAM as u32),
        ("NONE", NONE),
        ("SCAN_SPARE", SCAN_SPARE as u32),
        ("COPY_DEPTH", COPY_DEPTH as u32),
        ("ITEM_BYTES", ITEM_BYTES as u32),
        ("DESTINATION_BYTES", DESTINATION_BYTES as u32),
        ("TILE_ROWS", TILE_ROWS as u32),
        ("STAGE_WEIGHTS", STAGE_WEIGHTS as u32),
        ("MAX_TOP_K", limits::MAX_TOP_K as u32),
        ("MAX_GROUPS", limits::MAX_GROUPS as u32),
        ("FP8_GROUP", fp8::GROUP as u32),
        ("F32", type_code(DType::F32)),
        ("F16", type_code(DType::F16)),
        ("BF16", type_code(DType::BF16)),
        ("I64", type_code(DType::I64)),
        ("U8", type_code(DType::U8)),
        ("E4M3_FNUZ", type_code(DType::F8E4M3Fnuz)),
        ("SOFTMAX", score_code(Score::Softmax)),
        ("SIGMOID", score_code(Score::Sigmoid)),
        ("SQRT_SOFTPLUS", score_code(Score::SqrtSoftplus)),
        ("SPARSE_MIXER", score_code(Score::SparseMixer { jitter: 0.0 })),
        ("BAD_ID", Faults::BAD_ID.bits()),
        ("BAD_POSITION", Faults::BAD_POSITION.bits()),
        ("MASKED_OVERFLOW", Faults::OVERFLOW.bits()),
        ("DIRECT", Delivery::Direct as u32),
        ("PADDED", Delivery::Padded as u32),
        ("HEADER_SOURCE", header::SOURCE as u32),
        ("HEADER_HOME", header::HOME as u32),
        ("HEADER_ROW", header::ROW as u32),
        ("HEADER_TARGETS", header::TARGETS as u32),
        ("MISPLACED", MISPLACED as u32),
        ("STAMP_FINGERPRINT", stamp::FINGERPRINT as u32),
        ("STAMP_TURN", stamp::TURN as u32),
        ("STAMP_OWN_TURN", stamp::OWN_TURN as u32),
        ("STAMP_WORDS", stamp::WORDS as u32),
        ("PASS_KINDS", record::KINDS as u32),
        ("TOKEN_HEADER", record::TOKEN_HEADER as u32),
        ("RECORDER_IS_ON", record::state::IS_ON as u32),
        ("RECORDER_FIRST_LAYER", record::state::FIRST_LAYER as u32),
        ("RECORDER_PASS", record::state::PASS as u32),
        ("RECORDER_TOKENS", record::state::TOKENS as u32),
        ("RECORDER_SPARE", record::state::SPARE as u32),
        ("REPORT_FAILURE", report::FAILURE as u32),
        ("REPORT_ROUNDS", report::ROUNDS as u32),
        ("REPORT_OVERFLOW", report::OVERFLOW as u32),
        ("REPORT_HIGH_WATER", report::HIGH_WATER as u32),
        ("REPORT_WAITS", report::WAITS as u32),
    ];
    let floats = [
        ("LARGEST", f32::MAX),
        ("LOG2_E", std::f32::consts::LOG2_E),
        ("SQRT_HALF", std::f32::consts::FRAC_1_SQRT_2),
        ("EXP_MIN", math::EXP_MIN),
        ("EXP_MAX", math::EXP_MAX),
        ("ROUNDER", math::ROUNDER),
        ("LN2_HIGH", math::LN2_HIGH),
        ("LN2_LOW", math::LN2_LOW),
        ("SOFTPLUS_LINEAR", math::SOFTPLUS_LINEAR),
        ("TANH_NEAR", math::TANH_NEAR),
        ("GELU_CUBIC", math::GELU_CUBIC),
        ("MIN_AMAX", fp8::MIN_AMAX),
    ];
    let mut text = format!("[[maybe_unused]] constexpr u64 FAILED = {FAILED}ull;\n");
    for (name, value) in integers {
        let _ = writeln!(text, "[[maybe_unused]] constexpr u32 {name} = {value}u;");
    }
    for (name, value) in floats {
        let _ = writeln!(text, "[[maybe_unused]] constexpr float {name} = {};", literal(value));
    }
    text + &horner("exp_series", &math::EXP_SERIES)
        + &horner("log_series", &math::LOG_SERIES)
        + &horner("tanh_series", &math::TANH_SERIES)
}

/// The value's exact decimal as a double, so that no compiler's rounding matters.
fn literal(value: f32) -> String {
    format!("{:e}f", f64::from(value))
}

fn horner(name: &str, coefficients: &[f32]) -> String {
    let terms = coefficients.iter().map(|&coefficient| literal(coefficient));
    let body = terms.reduce(|sum, term| format!("fused({sum}, x, {term})")).unwrap_or_default();
    format!("MO_INLINE float {name}(float x) {{ return {body}; }}\n")
}
