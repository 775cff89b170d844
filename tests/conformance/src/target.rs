use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use moeity_core::{Backend, Communicator, Result};

/// How the cases run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// Inputs that each random case tries. Fixed cases ignore it.
    pub cases: u32,
    /// Decides every input.
    pub seed: u64,
    /// Whether each operation is captured as a graph on one input and replayed on another.
    pub graphs: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { cases: 96, seed: 0, graphs: false }
    }
}

impl Options {
    /// Tries `cases` inputs in each random case.
    pub fn cases(self, cases: u32) -> Self {
        Self { cases, ..self }
    }

    /// Draws the inputs from `seed`.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Runs the operations as graphs, which only devices have.
    pub fn graphs(self, graphs: bool) -> Self {
        Self { graphs, ..self }
    }

    /// Lets `MOEITY_CASES` and `MOEITY_SEED` override the options, as [`tests!`](crate::tests) does.
    ///
    /// # Panics
    ///
    /// If one of them is not a number.
    pub fn or_from_env(self) -> Self {
        self.cases(variable("MOEITY_CASES").unwrap_or(self.cases))
            .seed(variable("MOEITY_SEED").unwrap_or(self.seed))
    }
}

fn variable<T: FromStr>(name: &str) -> Option<T> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} is `{text}`, not a whole number")))
}

type Group = dyn Fn(&[Backend]) -> Result<Vec<Communicator>> + Send + Sync;

/// The backend under test.
#[derive(Clone)]
pub struct Target {
    open: Arc<dyn Fn(usize) -> Result<Backend> + Send + Sync>,
    pub(crate) group: Option<Arc<Group>>,
    pub(crate) options: Options,
}

impl Target {
    /// `open` gives the backend of a rank; cases on one device use rank 0.
    ///
    /// Launches are counted by backend, so cases that run at once must not get the same one.
    pub fn new(open: impl Fn(usize) -> Result<Backend> + Send + Sync + 'static) -> Self {
        Self { open: Arc::new(open), group: None, options: Options::default() }
    }

    /// Replaces the default options.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Takes communicators from a real library wherever each rank has a device of its own: one rank
    /// `start`s a group, and each `join`s it. Otherwise bytes go through the host's memory.
    pub fn communicators<Id: Sync + 'static>(
        self,
        start: fn(&Backend) -> Result<Id>,
        join: fn(&Backend, &Id, usize, usize) -> Result<Communicator>,
    ) -> Self {
        let group = move |backends: &[Backend]| {
            let id = start(&backends[0])?;
            crate::ranks::on_threads(backends, |rank, backend| {
                join(backend, &id, rank, backends.len())
            })
            .into_iter()
            .collect()
        };
        Self { group: Some(Arc::new(group)), ..self }
    }

    pub(crate) fn open(&self, rank: usize) -> Result<Backend> {
        (self.open)(rank)
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Target").field("options", &self.options).finish_non_exhaustive()
    }
}
