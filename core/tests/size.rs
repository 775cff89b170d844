//! The size of an exchange, and the specs that are refused.

use moeity_core::{DType, ExchangeSpec, Layout, ScaleLayout, Spec, Transport};

fn deepseek(ranks: usize, tokens: usize) -> ExchangeSpec {
    ExchangeSpec::new(&Spec::new(256, 8), ranks, tokens, 7168, DType::BF16)
}

#[test]
fn memory_follows_the_capacity_and_not_the_ranks() {
    let [few, many] = [32, 256].map(|ranks| deepseek(ranks, 4096).capacity(40_960).size().unwrap());
    assert!(few.total_bytes <= 1700 << 20, "{few:?}");
    assert!(many.total_bytes * 100 <= few.total_bytes * 105, "{many:?}");
    assert_eq!(few.expert_row_bytes, 40_960 * 7168 * 2);
    assert_eq!((few.worst_case_rounds, many.worst_case_rounds), (26, 205));
}

#[test]
fn an_inbox_holds_a_round_or_at_low_latency_every_token() {
    let (spec, row) = (deepseek(8, 128).capacity(2000), 7168 * 2);
    let (default, low) = (spec.size().unwrap(), spec.low_latency().size().unwrap());
    assert_eq!((default.uncached_only_bytes, low.uncached_only_bytes), (2000 * row, 0));
    // Every rank's tokens, and a row for each of our assignments. Headers and counts are the rest.
    assert_eq!(low.peer_bytes / row, 8 * 128 + 128 * 8 + 8);
    assert_eq!(low.expert_row_bytes, default.expert_row_bytes);
}

#[test]
fn the_capacity_has_a_default_and_is_clamped_to_the_worst_case() {
    let capacity = |spec: ExchangeSpec| spec.size().unwrap().capacity;
    assert_eq!(capacity(deepseek(32, 4096)), 2 * 4096 * 8);
    assert_eq!(capacity(deepseek(32, 128)), (256 << 20) / (2 * 7168));
    assert_eq!(capacity(deepseek(8, 128)), 8 * 128 * 8);
    assert_eq!(capacity(deepseek(8, 128).by_token().capacity(usize::MAX)), 8 * 128);
}

#[test]
fn a_spec_that_cannot_work_is_refused_with_the_cause() {
    let base = deepseek(8, 128);
    let llama = ExchangeSpec::new(&Spec::new(16, 2).weight_on_input(), 2, 4, 128, DType::BF16);
    for (spec, cause) in [
        (deepseek(0, 1), "`ranks` must be at least 1"),
        (deepseek(1025, 1), "above the limit of 1024"),
        (deepseek(2, 0), "`max_tokens` must be at least 1"),
        (deepseek(1024, usize::MAX), "ranks × max_tokens × top_k"),
        (base.capacity(0), "`capacity` must be at least 1"),
        (base.max_rounds(0), "`max_rounds` must be at least 1"),
        (base.deadline(std::time::Duration::ZERO), "`deadline` must not be zero"),
        (base.layout(Layout::aligned(0)), "`block` must be at least 1"),
        (base.layout(Layout::masked(usize::MAX)), "max_rows is"),
        (base.layout(Layout::masked(8)).capacity(9), "does not apply to a masked layout"),
        (base.layout(Layout::aligned(8)).by_token(), "does not apply to rows by token"),
        (base.layout(Layout::aligned(8).keep_remote()), "keeps remote rows"),
        (base.quantize(DType::BF16, ScaleLayout::RowMajor), "expected e4m3fn or e4m3fnuz"),
        (base.payload(DType::U8, 0), "`payload columns` must be at least 1"),
        (base.scales(DType::F32, usize::MAX), "scales in a row"),
        (base.transport(Transport::PaddedCollective).max_rounds(2), "must be 1 with a padded"),
        (base.transport(Transport::PaddedCollective).capacity(9), "must be set to 1"),
        (llama.payload(DType::U8, 64), "for weights to multiply it"),
        (ExchangeSpec::new(&Spec::new(8, 2), 2, 4, 8, DType::U8), "`dtype` has type u8"),
        (
            ExchangeSpec::new(&Spec::new(8, 2).local_experts(4), 2, 4, 8, DType::F32),
            "local_experts",
        ),
    ] {
        let error = spec.size().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
