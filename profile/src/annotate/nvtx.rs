//! NVTX 3 has no library. A tool names its own in `NVTX_INJECTION64_PATH`, and that library writes
//! its functions into tables that we hand it.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering};

use libloading::Library;

use super::Ranges;

/// The number of each module's callback ids, the unused id 0 included: the core, CUDA, OpenCL, the
/// CUDA runtime, domains and synchronisation. A tool may refuse a client that lacks one.
const MODULE_SIZES: [usize; 6] = [16, 9, 15, 7, 16, 7];
/// The largest module, and the null that ends a table.
const TABLE: usize = 17;
const RANGE_PUSH_A: usize = 9;
const RANGE_POP: usize = 11;

type Slot = AtomicPtr<c_void>;

/// Where the tool writes its functions.
static SLOTS: [[Slot; TABLE]; 6] = [const { [const { AtomicPtr::new(null_mut()) }; TABLE] }; 6];
/// The address of each slot, which is how the tool finds it.
static TABLES: [[AtomicPtr<Slot>; TABLE]; 6] =
    [const { [const { AtomicPtr::new(null_mut()) }; TABLE] }; 6];

#[repr(C)]
struct Callbacks {
    bytes: usize,
    module_table: unsafe extern "C" fn(c_int, *mut *const c_void, *mut c_uint) -> c_int,
}

#[repr(C)]
struct Version {
    bytes: usize,
    version: u32,
    reserved: u32,
    set_tool_version: extern "C" fn(u32),
}

/// # Safety
///
/// Each pointer is null or can be written.
unsafe extern "C" fn module_table(
    module: c_int,
    table: *mut *const c_void,
    size: *mut c_uint,
) -> c_int {
    let index = (module as usize).wrapping_sub(1);
    let Some(&ids) = MODULE_SIZES.get(index) else { return 0 };
    for id in 1..ids {
        TABLES[index][id].store((&raw const SLOTS[index][id]).cast_mut(), Ordering::Relaxed);
    }
    // SAFETY: the caller's promise.
    let (table, size) = unsafe { (table.as_mut(), size.as_mut()) };
    table.into_iter().for_each(|table| *table = TABLES[index].as_ptr().cast());
    size.into_iter().for_each(|size| *size = ids as c_uint);
    1
}

extern "C" fn export_table(id: u32) -> *const c_void {
    extern "C" fn set_tool_version(_: u32) {}
    static CALLBACKS: Callbacks = Callbacks { bytes: size_of::<Callbacks>(), module_table };
    static VERSION: Version =
        Version { bytes: size_of::<Version>(), version: 3, reserved: 0, set_tool_version };
    match id {
        1 => (&raw const CALLBACKS).cast(),
        3 => (&raw const VERSION).cast(),
        _ => null(),
    }
}

/// Lets the tool in, if there is one. It is called once.
pub(super) fn attach() -> Option<Ranges> {
    type Initialize = unsafe extern "C" fn(extern "C" fn(u32) -> *const c_void) -> c_int;
    let path = std::env::var_os("NVTX_INJECTION64_PATH")?;
    // SAFETY: whoever set the variable vouches that this is an NVTX tool, whose entry point has this
    // type. It is never unloaded, and the tables are static.
    let is_attached = unsafe {
        let library = std::mem::ManuallyDrop::new(Library::new(&path).ok()?);
        library.get::<Initialize>(c"InitializeInjectionNvtx2").ok()?(export_table) != 0
    };
    let [push, pop] = [RANGE_PUSH_A, RANGE_POP].map(|id| SLOTS[0][id].load(Ordering::Acquire));
    if !is_attached || push.is_null() || pop.is_null() {
        return None;
    }
    // SAFETY: the slots hold `nvtxRangePushA` and `nvtxRangePop`, which are the two fields in order.
    Some(unsafe { std::mem::transmute::<[*mut c_void; 2], Ranges>([push, pop]) })
}
