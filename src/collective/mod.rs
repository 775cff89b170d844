//! [`Communicator`](crate::Communicator)s, for ranks on several hosts.
//!
//! NCCL comes with the feature `cuda` and RCCL with `rocm`; both are loaded when first used. MPI,
//! for the CPU backends, comes with the feature `mpi`.

#[cfg(feature = "mpi")]
mod mpi;
#[cfg(any(feature = "cuda", feature = "rocm"))]
mod nccl;

#[cfg(feature = "mpi")]
pub use self::mpi::{mpi_borrowed, mpi_world};
#[cfg(any(feature = "cuda", feature = "rocm"))]
pub use self::nccl::{NcclId, nccl, nccl_borrowed};
