//! Weights in the interleaved form that llama.cpp gives them as it loads a model.

use std::ffi::{CStr, c_void};
use std::ptr;

use benchmark_contender::Result;
use llama_cpp_sys_2::*;

/// Owns the copies.
pub struct Repacked {
    kind: ggml_backend_buffer_type_t,
    buffers: Vec<ggml_backend_buffer_t>,
}

impl Repacked {
    pub fn new() -> Result<Self> {
        type List = unsafe extern "C" fn(ggml_backend_dev_t) -> *mut ggml_backend_buffer_type_t;
        // SAFETY: ggml-backend.h gives the function that type, and its list ends with a null.
        unsafe {
            let registry = ggml_backend_cpu_reg();
            let name = c"ggml_backend_dev_get_extra_bufts";
            let list = ggml_backend_reg_get_proc_address(registry, name.as_ptr());
            let list = std::mem::transmute::<*mut c_void, Option<List>>(list);
            let kinds =
                list.ok_or("ggml lists no buffer types")?(ggml_backend_reg_dev_get(registry, 0));
            let kind = (0..)
                .map(|index| kinds.add(index).read())
                .take_while(|kind| !kind.is_null())
                .find(|&kind| CStr::from_ptr(ggml_backend_buft_name(kind)) == c"CPU_REPACK");
            Ok(Self { kind: kind.ok_or("this ggml cannot repack")?, buffers: Vec::new() })
        }
    }

    /// Moves a tensor into a copy of its data, unless ggml has no such form for it on this CPU.
    ///
    /// # Safety
    ///
    /// The tensor is live, has data and no buffer, and is not used after `self` is dropped.
    pub unsafe fn take(&mut self, tensor: *mut ggml_tensor) {
        // SAFETY: the caller's promise. ggml aborts where it cannot go on.
        unsafe {
            let bytes = ggml_backend_buft_get_alloc_size(self.kind, tensor);
            let buffer = ggml_backend_buft_alloc_buffer(self.kind, bytes);
            self.buffers.push(buffer);
            let data = std::mem::replace(&mut (*tensor).data, ptr::null_mut());
            ggml_backend_tensor_alloc(buffer, tensor, ggml_backend_buffer_get_base(buffer));
            if (*tensor).extra.is_null() {
                ((*tensor).data, (*tensor).buffer) = (data, ptr::null_mut());
            } else {
                ggml_backend_tensor_set(tensor, data, 0, ggml_nbytes(tensor));
            }
        }
    }
}

impl Drop for Repacked {
    fn drop(&mut self) {
        // SAFETY: each was made in `take`, and is not used again.
        self.buffers.drain(..).for_each(|buffer| unsafe { ggml_backend_buffer_free(buffer) });
    }
}
