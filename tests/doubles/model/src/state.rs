use std::collections::{BTreeMap, HashMap};
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard};
use std::thread::{self, ThreadId};

use crate::capture::Graph;
use crate::collective::{Communicator, Group, Open, UniqueId};
use crate::context::{Context, Device};
use crate::memory::Allocation;
use crate::module::{Function, Module};
use crate::queue::Queue;
use crate::stream::{Event, Stream};
use crate::{Result, Status};

/// Whose driver this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    /// A thread has a stack of contexts, empty at first.
    Cuda,
    /// Each device has one context, and a thread starts on the first device.
    Hip,
}

/// What the C interface passes as an opaque pointer. None is used twice.
pub type Handle = usize;

/// The live objects of one kind.
pub(crate) struct Table<T>(HashMap<Handle, T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> Table<T> {
    pub fn add(&mut self, object: T) -> Handle {
        use std::sync::atomic::{AtomicUsize, Ordering};
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        let handle = NEXT.fetch_add(0x10, Ordering::Relaxed);
        self.0.insert(handle, object);
        handle
    }

    pub fn get(&mut self, handle: Handle) -> Result<&mut T> {
        self.0.get_mut(&handle).ok_or_else(|| {
            let kind = std::any::type_name::<T>().rsplit("::").next().unwrap_or_default();
            Status::InvalidHandle.because(format!("{handle:#x} is no live {kind}"))
        })
    }

    pub fn remove(&mut self, handle: Handle) -> Result {
        self.get(handle)?;
        self.0.remove(&handle);
        Ok(())
    }

    pub fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        self.0.retain(|_, object| keep(object));
    }

    pub fn find(&self, matches: impl Fn(&T) -> bool) -> Option<Handle> {
        self.0.iter().find(|(_, object)| matches(object)).map(|(&handle, _)| handle)
    }

    pub fn all(&self, matches: impl Fn(&T) -> bool) -> impl Iterator<Item = Handle> {
        self.0.iter().filter(move |(_, object)| matches(object)).map(|(&handle, _)| handle)
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.values()
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.values_mut()
    }
}

#[derive(Default)]
pub(crate) struct Thread {
    pub contexts: Vec<Handle>,
    pub group: Option<Open>,
    pub last_error: i32,
    /// Which captures restrict it.
    pub capture_mode: u32,
    /// Whether the call in progress will report an injected error.
    pub is_failing: bool,
}

/// All that the driver knows.
#[derive(Default)]
pub struct State {
    pub(crate) vendor: Option<Vendor>,
    /// Empty until the driver is initialised.
    pub(crate) devices: Vec<Device>,
    pub(crate) queues: Vec<Queue>,
    pub(crate) threads: HashMap<ThreadId, Thread>,
    pub(crate) contexts: Table<Context>,
    pub(crate) allocations: BTreeMap<usize, Arc<Allocation>>,
    pub(crate) streams: Table<Stream>,
    pub(crate) events: Table<Event>,
    pub(crate) graphs: Table<Graph>,
    pub(crate) executables: Table<Graph>,
    pub(crate) modules: Table<Module>,
    pub(crate) functions: Table<Function>,
    pub(crate) groups: HashMap<UniqueId, Arc<Group>>,
    pub(crate) communicators: Table<Communicator>,
    /// Objects that were alive when their context was destroyed.
    pub(crate) abandoned: usize,
    pub(crate) kernels_run: u64,
    pub(crate) kernels_run_as_ptx: u64,
    pub(crate) misuses: u64,
}

impl State {
    pub(crate) fn thread(&mut self) -> &mut Thread {
        self.threads.entry(thread::current().id()).or_default()
    }

    pub(crate) fn is_hip(&self) -> bool {
        self.vendor == Some(Vendor::Hip)
    }

    pub(crate) fn misuse(&mut self, what: &str) {
        self.misuses += 1;
        crate::control::say(what);
    }

    pub(crate) fn objects(&self) -> usize {
        self.allocations.len()
            + self.streams.values().filter(|stream| stream.is_created()).count()
            + self.events.0.len()
            + self.graphs.0.len()
            + self.executables.0.len()
            + self.modules.0.len()
            + self.communicators.0.len()
    }

    /// The thread's last failure, which stays until it is taken, as in ROCm 7.
    pub fn take_last_error(&mut self) -> i32 {
        std::mem::take(&mut self.thread().last_error)
    }
}

static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);

/// The locked state. Calls that wait release the lock meanwhile.
pub struct Driver(Option<MutexGuard<'static, State>>);

impl Driver {
    /// Takes the lock.
    pub fn lock() -> Self {
        Self(Some(STATE.lock().unwrap()))
    }

    pub(crate) fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.0 = None;
        let result = work();
        *self = Self::lock();
        result
    }

    pub(crate) fn sleep(&mut self, until: &Condvar) {
        self.0 = self.0.take().map(|guard| until.wait(guard).unwrap());
    }
}

impl Deref for Driver {
    type Target = State;

    fn deref(&self) -> &State {
        self.0.as_ref().expect("locked between methods")
    }
}

impl DerefMut for Driver {
    fn deref_mut(&mut self) -> &mut State {
        self.0.as_mut().expect("locked between methods")
    }
}
