use moeity_balance::{Load, Statistics};
use moeity_core::{Pass, PassKind, Recording};

use crate::support::assert_close;

/// Three layers on two ranks, with one expert each.
fn recording(passes: impl IntoIterator<Item = (PassKind, [u32; 6])>) -> Recording {
    let mut recording = Recording::new(3, 2, 2, 2).unwrap();
    for (number, (kind, rows)) in passes.into_iter().enumerate() {
        let mut pass = Pass::default();
        (pass.number, pass.kind) = (number as u64, kind);
        let (counts, totals) = (&mut pass.counts, &mut recording.totals);
        [counts.logical, counts.physical, counts.by_rank] = [(); 3].map(|()| rows.to_vec());
        for totals in [&mut totals.logical, &mut totals.physical, &mut totals.by_rank] {
            totals.iter_mut().zip(rows).for_each(|(total, rows)| *total += u64::from(rows));
        }
        recording.passes.push(pass);
    }
    recording
}

#[test]
fn balancedness_compares_ranks_and_skips_dense_layers() {
    let statistics = Statistics::of(&recording([(PassKind::Decode, [0, 0, 100, 200, 100, 200])]));
    let statistics = statistics.unwrap();
    assert_eq!(statistics.balancedness(10), Some(0.75));
    assert_close(statistics.imbalance().unwrap(), 4.0 / 3.0);
}

#[test]
fn windows_take_the_latest_passes_that_have_rows() {
    let even = std::iter::repeat_n((PassKind::Prefill, [1; 6]), 1500);
    let lopsided = std::iter::repeat_n((PassKind::Decode, [0, 5, 0, 5, 5, 0]), 10);
    let passes = even.chain(lopsided).chain([(PassKind::Decode, [0; 6])]);
    let statistics = Statistics::of(&recording(passes)).unwrap();
    for (window, expected) in Statistics::WINDOWS.into_iter().zip([0.5, 0.95, 0.995]) {
        assert_close(statistics.balancedness(window).unwrap(), expected);
    }
    assert_eq!(statistics.balancedness_of(PassKind::Prefill, 10), Some(1.0));
    assert_eq!(statistics.balancedness_of(PassKind::Untagged, 10), None);
}

#[test]
fn nothing_overflows_and_nothing_is_made_up() {
    let large = recording([(PassKind::Decode, [u32::MAX; 6]); 3]);
    assert_eq!(Statistics::of(&large).unwrap().balancedness(10), Some(1.0));
    assert_eq!(Load::of(&large).unwrap().rows().next().unwrap()[0], 12_884_901_885.0);
    let mut empty = recording([]);
    let statistics = Statistics::of(&empty).unwrap();
    assert_eq!((statistics.balancedness(10), statistics.imbalance()), (None, None));
    empty.traffic.pop();
    assert!(Statistics::of(&empty).is_err());
}

#[cfg(feature = "prometheus")]
#[test]
fn metrics_show_the_latest_recording() {
    use moeity_balance::prometheus_client::{encoding::text::encode, registry::Registry};

    let mut registry = Registry::default();
    let metrics = moeity_balance::Metrics::register(&mut registry);
    let scrape = || {
        let mut text = String::new();
        encode(&mut text, &registry).unwrap();
        text
    };
    assert_eq!(scrape(), "# EOF\n");
    let mut recorded = recording([(PassKind::Decode, [0, 0, 100, 200, 100, 200])]);
    (recorded.traffic, recorded.dropped_tokens) = (vec![1, 1 << 40, 3, 4], 7);
    metrics.update(&recorded).unwrap();
    for line in [
        r#"moeity_balancedness{passes="1000"} 0.75"#,
        r#"moeity_traffic_rows_total{from="0",to="1"} 1099511627776"#,
        "moeity_dropped_tokens_total 7",
    ] {
        assert!(scrape().lines().any(|found| found == line), "{line} not in {}", scrape());
    }
    metrics.update(&recording([])).unwrap();
    assert!(!scrape().contains("passes=\""));
}
