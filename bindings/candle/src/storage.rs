//! The addresses of candle's storage.
//!
//! On CUDA, cudarc orders a buffer's uses on different streams by events: taking an address makes
//! the buffer's stream wait for them, and letting go records one. So each is taken again after a launch.

use candle_core::{CpuStorage, DType, Storage};

pub fn dtype(dtype: DType) -> Option<moeity::DType> {
    Some(match dtype {
        DType::F32 => moeity::DType::F32,
        DType::F16 => moeity::DType::F16,
        DType::BF16 => moeity::DType::BF16,
        DType::I32 => moeity::DType::I32,
        DType::U32 => moeity::DType::U32,
        DType::I64 => moeity::DType::I64,
        DType::U8 => moeity::DType::U8,
        DType::F8E4M3 => moeity::DType::F8E4M3Fn,
        _ => return None,
    })
}

/// Evaluates `$address` for the buffer of whichever type `$storage` has.
macro_rules! of_any_type {
    ($storage:expr, $kind:ident, $buffer:ident => $address:expr) => {
        of_any_type!($storage, $kind, $buffer => $address, F32 F16 BF16 I32 U32 I64 U8 F8E4M3)
    };
    ($storage:expr, $kind:ident, $buffer:ident => $address:expr, $($variant:ident)*) => {
        match $storage {
            $($kind::$variant($buffer) => Some($address),)*
            _ => None,
        }
    };
}

#[cfg(feature = "cuda")]
use candle_core::cuda::{
    CudaStorageSlice,
    cudarc::driver::{DevicePtr, DevicePtrMut},
};

pub fn address(storage: &Storage) -> Option<u64> {
    match storage {
        Storage::Cpu(cpu) => {
            of_any_type!(cpu, CpuStorage, data => data.as_ptr().expose_provenance() as u64)
        }
        #[cfg(feature = "cuda")]
        Storage::Cuda(gpu) => {
            of_any_type!(&gpu.slice, CudaStorageSlice, data => data.device_ptr(&gpu.device.cuda_stream()).0)
        }
        _ => None,
    }
}

pub fn address_mut(storage: &mut Storage) -> Option<u64> {
    match storage {
        Storage::Cpu(cpu) => {
            of_any_type!(cpu, CpuStorage, data => data.as_mut_ptr().expose_provenance() as u64)
        }
        #[cfg(feature = "cuda")]
        Storage::Cuda(gpu) => {
            let stream = gpu.device.cuda_stream();
            of_any_type!(&mut gpu.slice, CudaStorageSlice, data => data.device_ptr_mut(&stream).0)
        }
        _ => None,
    }
}
