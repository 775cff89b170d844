//! The conformance suite on real cards, directly and as replayed graphs. Whether a vendor's tests
//! are ignored is decided when they start, so a plain `cargo test` runs them wherever it can.

use libtest_mimic::{Arguments, Trial};
use moeity::backend::{cuda, cuda_device_count, rocm, rocm_device_count};
use moeity::collective::{NcclId, nccl};
use moeity::{Backend, Error, Result};
use moeity_conformance::{Options, Target, cases, large_cases, run_test};

fn main() {
    let mut arguments = Arguments::from_args();
    // Freeing memory waits for the whole card, which another case's ranks may be waiting on.
    arguments.test_threads.get_or_insert(1);
    let mut trials = suite("cuda", cuda, cuda_device_count);
    trials.extend(suite("rocm", rocm, rocm_device_count));
    libtest_mimic::run(&arguments, trials).exit();
}

fn suite(
    vendor: &str,
    open: fn(usize) -> Result<Backend>,
    count: fn() -> Result<usize>,
) -> Vec<Trial> {
    // Any other error is the backend's fault, and fails the tests.
    let first = open(0);
    let has_nccl = first.as_ref().is_ok_and(|backend| NcclId::new(backend).is_ok());
    let absence = first.err().filter(|error| matches!(error, Error::Unavailable { .. }));
    if let Some(error) = &absence {
        eprintln!("ignoring {vendor}: {error}");
    }
    let quick = cases().flat_map(|case| [("direct", case), ("graphs", case)]);
    let trial = |(mode, case): (&'static str, moeity_conformance::Case)| {
        let target = Target::new(move |rank| open(rank % count()?))
            .options(Options::default().graphs(mode == "graphs"));
        let target = if has_nccl { target.communicators(NcclId::new, nccl) } else { target };
        let run = move || {
            run_test(case.name(), [target]);
            Ok(())
        };
        Trial::test(format!("{vendor}::{mode}::{}", case.name()), run)
            .with_ignored_flag(absence.is_some() || mode == "large")
    };
    quick.chain(large_cases().map(|case| ("large", case))).map(trial).collect()
}
