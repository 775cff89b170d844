//! Opening GPUs. These functions exist in every build, so that callers need no `cfg`.

use moeity_core::{Backend, Result};

/// Opens an NVIDIA GPU in its primary context, which the CUDA runtime, PyTorch and candle use too.
///
/// Without the feature `cuda`, a driver, that device, or a way to get kernels for it, the error is
/// [`Unavailable`](moeity_core::Error::Unavailable) and says what is missing.
pub fn cuda(ordinal: usize) -> Result<Backend> {
    nvidia::open(ordinal, nvidia::EMBEDDED)
}

/// Opens the GPU of an engine's own `CUcontext`, which is never destroyed here.
///
/// # Safety
///
/// The context must stay alive until the backend and everything made from it have been dropped.
pub unsafe fn cuda_in_context(context: u64) -> Result<Backend> {
    // SAFETY: as the caller says.
    unsafe { nvidia::open_in_context(context, nvidia::EMBEDDED) }
}

/// The number of visible NVIDIA GPUs. None is an error that says what is missing.
pub fn cuda_device_count() -> Result<usize> {
    nvidia::device_count()
}

/// Opens an AMD GPU, through the HIP runtime that is in the process already if there is one.
///
/// Without the feature `rocm`, a runtime, that device, or a way to get kernels for it, the error is
/// [`Unavailable`](moeity_core::Error::Unavailable) and says what is missing.
pub fn rocm(ordinal: usize) -> Result<Backend> {
    amd::open(ordinal, amd::EMBEDDED)
}

/// The number of visible AMD GPUs. None is an error that says what is missing.
pub fn rocm_device_count() -> Result<usize> {
    amd::device_count()
}

/// Declares a module that is a backend's crate with its embedded images, or a stand-in that refuses.
macro_rules! backend {
    ($module:ident, $feature:literal, $krate:ident $(, $borrow:ident)?) => {
        #[cfg(feature = $feature)]
        mod $module {
            pub use $krate::*;

            #[cfg(feature = "aot")]
            pub static EMBEDDED: &[Embedded] =
                include!(concat!(env!("OUT_DIR"), "/", $feature, ".rs"));
            #[cfg(not(feature = "aot"))]
            pub static EMBEDDED: &[Embedded] = &[];
        }

        #[cfg(not(feature = $feature))]
        mod $module {
            use moeity_core::{Backend, Error, Result};

            pub const EMBEDDED: () = ();

            fn refuse<T>() -> Result<T> {
                let reason = concat!("this build lacks the Cargo feature `", $feature, "`").into();
                Err(Error::Unavailable { backend: $feature, reason })
            }

            pub fn device_count() -> Result<usize> {
                refuse()
            }

            pub fn open(_ordinal: usize, (): ()) -> Result<Backend> {
                refuse()
            }

            $(pub unsafe fn $borrow(_context: u64, (): ()) -> Result<Backend> {
                refuse()
            })?
        }
    };
}

backend!(nvidia, "cuda", moeity_cuda, open_in_context);
backend!(amd, "rocm", moeity_rocm);

#[cfg(test)]
mod tests {
    #[cfg(not(all(feature = "cuda", feature = "rocm")))]
    fn assert_names<T: std::fmt::Debug>(feature: &str, result: moeity_core::Result<T>) {
        let error = result.unwrap_err();
        assert!(matches!(error, moeity_core::Error::Unavailable { .. }), "{error}");
        assert!(error.to_string().contains(&format!("feature `{feature}`")), "{error}");
    }

    #[test]
    #[cfg(not(feature = "cuda"))]
    fn cuda_names_its_feature() {
        assert_names("cuda", super::cuda(0));
        assert_names("cuda", super::cuda_device_count());
        // SAFETY: this build cannot use the context.
        assert_names("cuda", unsafe { super::cuda_in_context(1) });
    }

    #[test]
    #[cfg(not(feature = "rocm"))]
    fn rocm_names_its_feature() {
        assert_names("rocm", super::rocm(0));
        assert_names("rocm", super::rocm_device_count());
    }
}
