//! What a case works with, and how it fails.

use std::any::Any;
use std::fmt::Debug;

use fastrand::Rng;
use moeity_core::{Precision, WeightFormat, reference};
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngAlgorithm, TestCaseError, TestError, TestRng, TestRunner};

use crate::Target;
use crate::device::Device;
use crate::job::{Job, Outcome};

/// Enough to reach a small input, and few enough that a slow backend still reports soon.
const SHRINK_STEPS: u32 = 400;

pub type Checked<T = ()> = Result<T, Stop>;

/// Why a case ends early.
#[derive(Debug)]
pub enum Stop {
    Failed { reason: String, input: Option<String> },
    Skipped(String),
}

impl Stop {
    pub fn failed(reason: impl Into<String>) -> Self {
        Self::Failed { reason: reason.into(), input: None }
    }

    pub fn panicked(panic: &(dyn Any + Send)) -> Self {
        let owned = panic.downcast_ref::<String>().map(String::as_str);
        let message = owned.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Self::failed(format!("panic: {message}"))
    }

    /// Names the input that failed, or the step of it.
    pub fn on(self, outer: impl Debug) -> Self {
        match self {
            Self::Failed { reason, input } => {
                let inner = input.map(|input| format!(", {input}")).unwrap_or_default();
                Self::Failed { reason, input: Some(format!("{outer:?}{inner}")) }
            }
            skipped => skipped,
        }
    }
}

impl From<moeity_core::Error> for Stop {
    fn from(error: moeity_core::Error) -> Self {
        Self::failed(error.to_string())
    }
}

macro_rules! ensure {
    ($condition:expr, $($reason:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::context::Stop::failed(format!($($reason)*)));
        }
    };
}
pub(crate) use ensure;

pub fn expect<T: PartialEq + Debug>(what: &str, found: T, expected: T) -> Checked {
    ensure!(found == expected, "{what}: found {found:?}, expected {expected:?}");
    Ok(())
}

/// Checks each of some fixed inputs, and names the one that fails.
pub fn each<T: Debug>(
    inputs: impl IntoIterator<Item = T>,
    mut check: impl FnMut(&T) -> Checked,
) -> Checked {
    inputs.into_iter().try_for_each(|input| check(&input).map_err(|stop| stop.on(&input)))
}

pub struct Context {
    pub target: Target,
    /// Rank 0 of the target.
    pub device: Device,
    pub reference: Device,
    /// Differs from case to case, and does not depend on which others run.
    pub seed: u64,
    /// The protocol of the case's exchanges.
    pub low_latency: bool,
}

impl Context {
    pub fn new(target: &Target, case: &str) -> Checked<Self> {
        let mix = |seed: u64, byte| Rng::with_seed(seed ^ u64::from(byte)).u64(..);
        Ok(Self {
            target: target.clone(),
            device: Device::new(&target.open(0)?, target.options.graphs)?,
            reference: Device::new(&reference::backend(), false)?,
            seed: case.bytes().fold(target.options.seed, mix),
            low_latency: case.starts_with("low_latency::"),
        })
    }

    pub fn describe(&self) -> String {
        let info = self.device.backend().info();
        let mode = if self.target.options.graphs { ", as graphs" } else { "" };
        format!("{} ({} × {}{mode})", info.backend, info.processors, info.target)
    }

    pub fn is_host(&self) -> bool {
        self.device.backend().info().is_host
    }

    /// By the target's name, so that a backend cannot excuse itself from the cases.
    pub fn has_matrix_cores(&self) -> bool {
        let target = &self.device.backend().info().target;
        let is_older = ["sm_7", "gfx90", "gfx10"].iter().any(|older| target.starts_with(older));
        !self.is_host() && (!is_older || target.starts_with("gfx90a"))
    }

    /// Whether the target multiplies such weights in that very precision.
    pub fn multiplies(&self, format: WeightFormat, precision: Precision) -> bool {
        match precision {
            Precision::Int8 => self.is_host() && format.takes_int8(),
            Precision::F32 => self.is_host() || format.float_type().is_some(),
            _ => self.is_host() || self.has_matrix_cores(),
        }
    }

    pub fn rng(&self) -> Rng {
        Rng::with_seed(self.seed)
    }

    /// Runs a job on the target and on the reference, and returns what both gave.
    pub fn agree(&self, job: &Job) -> Checked<Outcome> {
        let found = self.device.run(job)?;
        found.same_as(&self.reference.run(job)?, "the reference")?;
        Ok(found)
    }

    /// Checks as many random inputs as the options ask for, and shrinks one that fails.
    pub fn random<S: Strategy>(&self, inputs: S, check: impl Fn(&S::Value) -> Checked) -> Checked {
        self.random_share(1, inputs, check)
    }

    /// Like [`Self::random`], with one input in `cost` for a check that is that much dearer.
    pub fn random_share<S: Strategy>(
        &self,
        cost: u32,
        inputs: S,
        check: impl Fn(&S::Value) -> Checked,
    ) -> Checked {
        let config = Config {
            cases: self.target.options.cases.div_ceil(cost),
            max_shrink_iters: SHRINK_STEPS,
            failure_persistence: None,
            ..Config::default()
        };
        let mut seed = [0; 32];
        self.rng().fill(&mut seed);
        let rng = TestRng::from_seed(RngAlgorithm::ChaCha, &seed);
        let ended = TestRunner::new_with_rng(config, rng).run(&inputs, |input| {
            check(&input).map_err(|stop| match stop {
                Stop::Failed { reason, input: Some(step) } => {
                    TestCaseError::fail(format!("{reason} (at {step})"))
                }
                Stop::Failed { reason, .. } | Stop::Skipped(reason) => TestCaseError::fail(reason),
            })
        });
        ended.map_err(|error| match error {
            TestError::Fail(reason, input) => Stop::failed(reason.message()).on(input),
            TestError::Abort(reason) => Stop::failed(reason.message()),
        })
    }
}
