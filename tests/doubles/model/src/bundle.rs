//! An image that holds a program's PTX before its cubin. The double runs that PTX, not the simulator.

use std::borrow::Cow;
use std::ffi::CStr;

const MAGIC: &[u8] = b"PTX and cubin\n";

/// Both parts are as NVRTC gives them, so `ptx` ends in a NUL.
pub fn bundle(ptx: &[u8], cubin: &[u8]) -> Vec<u8> {
    [MAGIC, ptx, cubin].concat()
}

/// An image's PTX, if it is a bundle, and the start of its machine code.
///
/// # Safety
///
/// `image` points to a whole bundle, or to bytes that depart from its magic before they end.
pub(crate) unsafe fn unbundle<'a>(image: *const u8) -> (Option<Cow<'a, str>>, *const u8) {
    // SAFETY: each byte is read only if those before it say that it exists.
    unsafe {
        if !MAGIC.iter().enumerate().all(|(index, &byte)| image.add(index).read() == byte) {
            return (None, image);
        }
        let ptx = CStr::from_ptr(image.add(MAGIC.len()).cast());
        (Some(ptx.to_string_lossy()), image.add(MAGIC.len() + ptx.count_bytes() + 1))
    }
}
