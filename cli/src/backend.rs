//! `--backend` and `--threads`.

use std::fmt;

use clap::ValueEnum;
use moeity::backend::{self, Cpu, Lanes, Simulator};
use moeity::{Backend, Error};
use serde::{Deserialize, Serialize};

use crate::failure::{Result, warn};
use crate::text::counted;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum BackendName {
    /// A GPU if one is usable, and otherwise the CPU
    Auto,
    /// The CPU, with SIMD instructions and several threads
    Cpu,
    /// The slow, simple CPU implementation that defines the correct results
    Reference,
    /// The GPU kernels, simulated on the CPU with 32 threads in a warp
    Sim32,
    /// The GPU kernels, simulated on the CPU with 64 threads in a warp
    Sim64,
    /// An NVIDIA GPU
    Cuda,
    /// An AMD GPU
    Rocm,
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct BackendArgs {
    /// Where the computation runs
    #[arg(long, value_enum, value_name = "NAME", default_value = "auto")]
    pub backend: BackendName,
    /// The number of threads that the cpu backend uses, for all ranks together [default: one for
    /// each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
}

impl BackendArgs {
    /// The backend of a command that has one rank.
    pub fn open(&self) -> Result<Backend> {
        self.open_rank(0, 1)
    }

    /// Ranks share the threads, and take the GPUs in turn.
    pub fn open_rank(&self, rank: usize, ranks: usize) -> Result<Backend> {
        if self.backend != BackendName::Auto {
            return Ok(self.open_device(rank, ranks)?);
        }
        for backend in [BackendName::Cuda, BackendName::Rocm] {
            let gpu = Self { backend, ..*self };
            match gpu.open_device(rank, ranks) {
                Err(error @ Error::Unavailable { .. }) if rank == 0 && gpu.gpus().is_ok() => {
                    warn(error)
                }
                Err(Error::Unavailable { .. }) => {}
                opened => return Ok(opened?),
            }
        }
        Ok(self.open_device(rank, ranks)?)
    }

    /// Like [`Self::open_rank`], where `auto` is the CPU.
    pub fn open_device(&self, rank: usize, ranks: usize) -> moeity::Result<Backend> {
        let ordinal = rank % self.gpus()?.unwrap_or(1);
        let simulator = |lanes| Ok(Simulator::new(lanes).seed(rank as u64).backend());
        match self.backend {
            BackendName::Auto | BackendName::Cpu => {
                let cores = || std::thread::available_parallelism().map_or(1, usize::from);
                Cpu::new()
                    .threads((self.threads.map_or_else(cores, usize::from) / ranks).max(1))
                    .backend()
            }
            BackendName::Reference => Ok(backend::reference()),
            BackendName::Sim32 => simulator(Lanes::ThirtyTwo),
            BackendName::Sim64 => simulator(Lanes::SixtyFour),
            BackendName::Cuda => backend::cuda(ordinal),
            BackendName::Rocm => backend::rocm(ordinal),
        }
    }

    /// How many cards there are, if the backend is a vendor's.
    pub fn gpus(&self) -> moeity::Result<Option<usize>> {
        match self.backend {
            BackendName::Cuda => backend::cuda_device_count().map(Some),
            BackendName::Rocm => backend::rocm_device_count().map(Some),
            _ => Ok(None),
        }
    }

    /// The same flags, with `auto` as what it came to.
    pub fn like(&self, opened: &Backend) -> Self {
        Self {
            backend: BackendName::from_str(opened.info().backend, false).unwrap_or(self.backend),
            ..*self
        }
    }

    /// The same flags, for a transport that moves only host memory.
    #[cfg(feature = "mpi")]
    pub fn on_host(&self) -> Result<Self> {
        match self.backend {
            BackendName::Auto | BackendName::Cpu => Ok(Self { backend: BackendName::Cpu, ..*self }),
            BackendName::Reference => Ok(*self),
            _ => Err(crate::failure::Failure::usage(
                "--transport mpi needs the backend cpu or reference",
            )),
        }
    }
}

/// What a report says of its backend.
#[derive(Clone, Serialize, Deserialize)]
pub struct Device {
    backend: String,
    name: String,
    target: String,
    software: String,
    processors: usize,
}

impl Device {
    pub fn of(backend: &Backend) -> Self {
        let info = backend.info().clone();
        Self {
            backend: info.backend.into(),
            name: info.name,
            target: info.target,
            software: info.software,
            processors: info.processors,
        }
    }

    /// Whether GPU kernels run on the CPU: on the simulator, or on a driver double over it.
    pub fn is_simulated(&self) -> bool {
        self.backend.starts_with("sim") || self.name.starts_with("Simulated")
    }

    /// What a reader must know of this device's times.
    pub fn caveat(&self) -> &'static str {
        if self.is_simulated() { "  (a simulator's, which say nothing of a GPU's)" } else { "" }
    }
}

/// With `#`, all that a bug report needs.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, {}", self.backend, self.name, self.target)?;
        if f.alternate() {
            let unit = if self.backend == "cpu" { "thread" } else { "processor" };
            write!(f, ", {}", counted(self.processors, unit))?;
            if !self.software.is_empty() {
                write!(f, "; {}", self.software)?;
            }
        }
        write!(f, ")")
    }
}
