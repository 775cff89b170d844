//! The calls that NVRTC and hiprtc have in common, under different names.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use crate::{SharedLibrary, text_of};

type Program = *mut c_void;
type Texts = *const *const c_char;

pub(super) struct Programs {
    create: unsafe extern "C" fn(
        *mut Program,
        *const c_char,
        *const c_char,
        c_int,
        Texts,
        Texts,
    ) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, Texts) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    log: Product,
    image: Product,
}

/// The two calls that fetch something from a program.
struct Product {
    size: unsafe extern "C" fn(Program, *mut usize) -> c_int,
    get: unsafe extern "C" fn(Program, *mut c_char) -> c_int,
}

impl Programs {
    /// `prefix` starts every function's name, and `image` is the library's word for one.
    pub(super) fn new(library: &SharedLibrary, prefix: &str, image: &str) -> Result<Self, String> {
        // SAFETY: the fields have the types in nvrtc.h and hiprtc.h.
        unsafe {
            let product = |what: &str| {
                let size = library.function(&format!("{prefix}Get{what}Size"))?;
                library.function(&format!("{prefix}Get{what}")).map(|get| Product { size, get })
            };
            Ok(Self {
                create: library.function(&format!("{prefix}CreateProgram"))?,
                compile: library.function(&format!("{prefix}CompileProgram"))?,
                destroy: library.function(&format!("{prefix}DestroyProgram"))?,
                error_string: library.function(&format!("{prefix}GetErrorString"))?,
                log: product("ProgramLog")?,
                image: product(image)?,
            })
        }
    }

    /// Returns the image, or the status and the compiler's log.
    pub(super) fn compile<'a>(
        &self,
        name: &str,
        source: &str,
        flags: impl Iterator<Item = &'a str>,
    ) -> Result<Vec<u8>, String> {
        let text = |text: &str| CString::new(text).map_err(|error| error.to_string());
        let (name, source) = (text(&format!("{name}.cu"))?, text(source)?);
        let flags = flags.map(text).collect::<Result<Vec<_>, _>>()?;
        let flags: Vec<_> = flags.iter().map(|flag| flag.as_ptr()).collect();
        let mut program = null_mut();
        // SAFETY: the strings outlive the program, which is live between `create` and `destroy`.
        unsafe {
            let (source, name) = (source.as_ptr(), name.as_ptr());
            self.check((self.create)(&mut program, source, name, 0, null(), null()))?;
            let status = (self.compile)(program, flags.len() as c_int, flags.as_ptr());
            let image = self.check(status).and_then(|()| self.fetch(program, &self.image));
            let image = image.map_err(|status| {
                let log = self.fetch(program, &self.log).unwrap_or_default();
                format!(
                    "{status}\n{}",
                    String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n'])
                )
            });
            (self.destroy)(&mut program);
            image
        }
    }

    pub(super) fn check(&self, status: c_int) -> Result<(), String> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the function takes any status, and returns a static string or null.
        Err(format!("{} ({status})", unsafe { text_of((self.error_string)(status)) }))
    }

    unsafe fn fetch(&self, program: Program, product: &Product) -> Result<Vec<u8>, String> {
        let mut size = 0;
        // SAFETY: the program is live, and the buffer has the size that the library asks for.
        unsafe {
            self.check((product.size)(program, &mut size))?;
            if size == 0 {
                return Err("the compiler wrote nothing".into());
            }
            let mut bytes = vec![0_u8; size];
            self.check((product.get)(program, bytes.as_mut_ptr().cast())).map(|()| bytes)
        }
    }
}
