//! `--backend` and `--threads`.

use std::fmt;

use clap::ValueEnum;
use moeity_core::Backend;
use serde::Serialize;

use crate::failure::{Failure, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum BackendName {
    /// A usable GPU, else cpu
    Auto,
    /// SIMD and threads
    Cpu,
    /// The scalar specification
    Reference,
    /// The GPU source on a simulator with 32 lanes
    Sim32,
    /// The GPU source on a simulator with 64 lanes
    Sim64,
    /// An NVIDIA GPU
    Cuda,
    /// An AMD GPU
    Rocm,
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct BackendArgs {
    /// What computes
    #[arg(long, value_enum, value_name = "NAME", default_value = "auto")]
    pub backend: BackendName,
    /// Threads of the cpu backend, over all ranks [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
}

impl BackendArgs {
    /// The backend of a command that has one rank.
    pub fn open(&self) -> Result<Backend> {
        match self.backend {
            BackendName::Auto | BackendName::Reference => Ok(moeity_core::reference::backend()),
            other => Err(Failure::usage(format!("this build has no {other:?} backend"))),
        }
    }
}

/// What a report says of its backend.
#[derive(Serialize)]
pub struct Device {
    backend: &'static str,
    name: String,
    target: String,
    software: String,
    processors: usize,
}

impl Device {
    pub fn of(backend: &Backend) -> Self {
        let info = backend.info().clone();
        Self {
            backend: info.backend,
            name: info.name,
            target: info.target,
            software: info.software,
            processors: info.processors,
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, {})", self.backend, self.name, self.target)
    }
}
