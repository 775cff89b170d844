use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::Target;
use crate::context::{Checked, Context, Stop};

/// One named check of a backend.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub(crate) name: &'static str,
    pub(crate) check: fn(&Context) -> Checked,
}

/// How a case ended, if it did not fail.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Everything agreed.
    Passed,
    /// The case does not apply to the target, for this reason.
    Skipped(String),
}

/// What it takes to reproduce a failed case.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure {
    /// The name of the case.
    pub case: &'static str,
    /// The seed of the options.
    pub seed: u64,
    /// The backend and how it ran.
    pub target: String,
    /// The error, or the first element that differs.
    pub reason: String,
    /// The input, shrunk if it was random.
    pub input: Option<String>,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { case, seed, target, reason, input } = self;
        write!(f, "{case} failed on {target} with seed {seed}: {reason}")?;
        input.iter().try_for_each(|input| write!(f, "\ninput: {input}"))
    }
}

impl std::error::Error for Failure {}

impl Case {
    /// The name, such as `route::random`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Runs the case. A panic in the backend is a failure like any other.
    pub fn run(&self, target: &Target) -> Result<Verdict, Failure> {
        let mut described = String::from("a backend that did not open");
        let ended = catch_unwind(AssertUnwindSafe(|| {
            let context = Context::new(target, self.name)?;
            described = context.describe();
            (self.check)(&context)
        }));
        match ended.unwrap_or_else(|panic| Err(Stop::panicked(&*panic))) {
            Ok(()) => Ok(Verdict::Passed),
            Err(Stop::Skipped(reason)) => Ok(Verdict::Skipped(reason)),
            Err(Stop::Failed { reason, input }) => {
                let seed = target.options.seed;
                Err(Failure { case: self.name, seed, target: described, reason, input })
            }
        }
    }
}

/// The body of each test that [`tests!`](crate::tests) makes.
pub fn run_test(name: &str, targets: impl IntoIterator<Item = Target>) {
    let case = crate::cases().chain(crate::large_cases()).find(|case| case.name == name);
    let case = case.unwrap_or_else(|| panic!("there is no case {name}"));
    let targets: Vec<_> = targets.into_iter().collect();
    assert!(!targets.is_empty(), "there is no target to run {name} on");
    for target in targets {
        let options = target.options.or_from_env();
        match case.run(&target.options(options)) {
            Ok(Verdict::Passed) => {}
            Ok(Verdict::Skipped(reason)) => println!("{name} does not apply: {reason}"),
            Err(failure) => panic!("{failure}"),
        }
    }
}

/// Makes a module of tests for each group of cases, to run on every [`Target`] of a list.
///
/// Attributes before the list, such as `#[ignore = "needs a card"]`, go on every test. The large
/// cases are always ignored unless asked for.
#[macro_export]
macro_rules! tests {
    (#[$attribute:meta] $targets:expr) => {
        $crate::with_cases!($crate::tests, @groups [#[$attribute]] ($targets));
    };
    ($targets:expr) => {
        $crate::with_cases!($crate::tests, @groups [] ($targets));
    };
    (@groups $attributes:tt $targets:tt [$($group:ident $names:tt)*] $large:ident $large_names:tt) => {
        $($crate::tests!(@group $attributes $targets $group $names);)*
        $crate::tests!(@group [#[ignore = "needs 6 GB of memory"]] $targets $large $large_names);
    };
    (@group $attributes:tt $targets:tt $group:ident { $($name:ident)* }) => {
        mod $group {
            #[allow(unused_imports)]
            use super::*;
            $($crate::tests!(@test $attributes $targets $group $name);)*
        }
    };
    (@test [$($attribute:tt)*] ($targets:expr) $group:ident $name:ident) => {
        #[test]
        $($attribute)*
        fn $name() {
            $crate::run_test(concat!(stringify!($group), "::", stringify!($name)), $targets);
        }
    };
}
