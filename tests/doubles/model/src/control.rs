//! The way into the model, and what tests can see and steer.

use std::sync::Mutex;

use crate::{Driver, Result, Vendor};

/// Sees the name of each call first, on its thread. A result other than zero fails it with that code.
pub type Hook = extern "C" fn(name: *const u8, length: usize) -> i32;

static HOOK: Mutex<Option<Hook>> = Mutex::new(None);

/// What a call has done when an injected error fails it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Nothing.
    Starts,
    /// All: like a real wait, or the real end of a capture, it leaves nothing to try again.
    Ends,
}

/// What has happened in a double, and what is alive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Census {
    /// Kernels that have run.
    pub kernels: u64,
    /// Work that is queued.
    pub queued: u64,
    /// Rules broken.
    pub misuses: u64,
    /// Contexts, allocations, streams, events, graphs and modules that the caller has made and not
    /// destroyed, those that went down with their context included.
    pub objects: u64,
    /// The size of all live allocations.
    pub bytes: u64,
}

/// Counts now.
pub fn census() -> Census {
    let driver = Driver::lock();
    let contexts = driver.contexts.values().map(|context| context.references).sum::<usize>();
    Census {
        kernels: driver.kernels_run,
        queued: driver.queues.iter().map(|queue| queue.len() as u64).sum(),
        misuses: driver.misuses,
        bytes: driver.allocations.values().map(|allocation| allocation.bytes as u64).sum(),
        objects: (contexts + driver.abandoned + driver.objects()) as u64,
    }
}

/// Replaces the hook.
pub fn set_hook(hook: Option<Hook>) {
    *HOOK.lock().unwrap() = hook;
}

/// Runs one driver call, and returns its status code.
pub fn call(
    vendor: Vendor,
    name: &str,
    effect: Effect,
    body: impl FnOnce(&mut Driver) -> Result,
) -> i32 {
    let hook = *HOOK.lock().unwrap();
    let injected = hook.map_or(0, |hook| hook(name.as_ptr(), name.len()));
    let mut driver = Driver::lock();
    if driver.vendor.replace(vendor).is_none() {
        // SAFETY: the handler is unregistered, by being run, if this library is unloaded.
        unsafe { atexit(report) };
    }
    driver.thread().is_failing = injected != 0;
    let mut code = injected;
    if (injected == 0 || effect == Effect::Ends)
        && let Err(refusal) = body(&mut driver)
    {
        code = refusal.status as i32;
        if refusal.status.is_misuse() {
            driver.misuse(&format!("{name}: {:?}: {}", refusal.status, refusal.reason));
        }
    }
    if code != 0 {
        driver.thread().last_error = code;
    }
    code
}

unsafe extern "C" {
    fn atexit(handler: extern "C" fn()) -> i32;
}

/// For programs that know nothing of the double.
extern "C" fn report() {
    let Census { kernels, misuses, objects, .. } = census();
    let ptx = Driver::lock().kernels_run_as_ptx;
    say(&format!(
        "{kernels} kernels run, {misuses} misuses, {objects} objects leaked; {ptx} as PTX"
    ));
}

/// Prints a line in one write, since ranks that are processes share their standard error.
pub(crate) fn say(what: &str) {
    let line = format!("driver double: {what}\n");
    eprint!("{line}");
}
