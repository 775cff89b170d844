//! The conformance suite on the real kernels, at both lane counts.

use moeity_conformance::{Case, Options, Target};
use moeity_sim::{Lanes, MatrixCores, Simulator};

/// The fewest with which a kernel that waits for peers has a second block.
const PROCESSORS: usize = 3;

/// The seed of the inputs decides the schedules too, and differs from rank to rank.
fn target(lanes: Lanes, processors: usize, options: Options) -> Target {
    let seed = options.or_from_env().seed << 16;
    let simulator = Simulator::new(lanes).processors(processors);
    Target::new(move |rank| Ok(simulator.seed(seed + rank as u64).backend())).options(options)
}

mod sim32 {
    use super::*;

    moeity_conformance::tests!([target(Lanes::ThirtyTwo, PROCESSORS, Options::default())]);
}

mod sim64 {
    use super::*;

    moeity_conformance::tests!([target(Lanes::SixtyFour, PROCESSORS, Options::default())]);
}

/// With the grids of a large card, which cut rows finely, and with other inputs.
mod graphs {
    use super::*;

    fn options() -> Options {
        Options::default().cases(16).seed(1).graphs(true)
    }

    moeity_conformance::tests!([
        target(Lanes::ThirtyTwo, 132, options()),
        target(Lanes::SixtyFour, 304, options()),
    ]);
}

/// AMD's RDNA differs from the above only in its matrix cores.
#[test]
fn the_tiled_products_pass_on_rdna() {
    for cores in [MatrixCores::Gfx11, MatrixCores::Gfx12] {
        let simulator = Simulator::new(Lanes::ThirtyTwo).matrix_cores(cores);
        let options = Options::default().cases(32).or_from_env();
        let target = Target::new(move |_| Ok(simulator.backend())).options(options);
        let is_tiled =
            |case: &Case| case.name().starts_with("tiles::") || case.name() == "formats::exact";
        for case in moeity_conformance::cases().filter(is_tiled) {
            moeity_conformance::run_test(case.name(), [target.clone()]);
        }
    }
}
