//! Devices, contexts and peer access.

use std::env;
use std::ops::Range;

use moeity_image::Limits;

use crate::queue::Queue;
use crate::state::State;
use crate::{Driver, Handle, Refusal, Result, Status};

/// A simulated card.
#[derive(Clone, Debug)]
pub struct Device {
    /// Such as `sm_90` or `gfx942:sramecc+:xnack-`.
    pub target: String,
    /// What the target allows.
    pub limits: Limits,
    pub(crate) primary: Handle,
    pub(crate) queues: Range<usize>,
}

impl Device {
    /// Few, so that grids which follow the processors stay quick to simulate.
    pub const PROCESSORS: i32 = 4;
    /// The memory of a device.
    pub const BYTES: usize = 4 << 30;
    /// Ticks a second of the clock that kernels read.
    pub const CLOCK_RATE: u64 = moeity_sim::CLOCK_RATE;

    /// The card's name.
    pub fn name(&self) -> String {
        format!("Simulated {}", self.target.split(':').next().unwrap_or_default())
    }
}

/// The major and minor compute capability of an NVIDIA target.
pub(crate) fn capability(target: &str) -> Option<(i32, i32)> {
    let sm: i32 = target.strip_prefix("sm_")?.parse().ok()?;
    Some((sm / 10, sm % 10))
}

#[derive(Default)]
pub(crate) struct Context {
    pub device: usize,
    /// Retains of a primary context; one for another.
    pub references: usize,
    pub peers: Vec<Handle>,
    /// A fault on the device fails all later work in its context.
    pub fault: Option<Refusal>,
}

impl State {
    /// Reads the devices from the environment, the first time.
    pub fn initialize(&mut self) -> Result {
        if !self.devices.is_empty() {
            return Ok(());
        }
        // One for the default streams, and the vendor's default number for the others.
        let queues = 1 + if self.is_hip() { 4 } else { 8 };
        let targets = env::var("MOEITY_DOUBLE_DEVICES").unwrap_or_default();
        for target in targets.split(',').filter(|target| !target.is_empty()) {
            if target.starts_with("gfx") != self.is_hip() {
                continue;
            }
            let limits = Limits::of(target).expect("MOEITY_DOUBLE_DEVICES names a known target");
            let features = if target.starts_with("gfx9") { ":sramecc+:xnack-" } else { "" };
            let (device, first) = (self.devices.len(), self.queues.len());
            self.queues.resize_with(first + queues, Queue::default);
            self.devices.push(Device {
                target: format!("{target}{features}"),
                limits,
                primary: self.contexts.add(Context { device, ..Context::default() }),
                queues: first..first + queues,
            });
        }
        Status::NoDevice.unless(!self.devices.is_empty(), "no device is configured")
    }

    /// The version that the driver reports.
    pub fn version(&self) -> i32 {
        let default = if self.is_hip() { 60_342_134 } else { 13_000 };
        env::var("MOEITY_DOUBLE_VERSION")
            .map_or(default, |version| version.parse().expect("MOEITY_DOUBLE_VERSION is a number"))
    }

    /// How many devices there are. HIP initialises itself; CUDA must have been.
    pub fn device_count(&mut self) -> Result<i32> {
        if self.is_hip() {
            self.initialize()?;
        }
        Status::NotInitialized.unless(!self.devices.is_empty(), "cuInit has not succeeded")?;
        Ok(self.devices.len() as i32)
    }

    /// The device of an ordinal.
    pub fn device(&mut self, ordinal: i32) -> Result<&Device> {
        let exists = (0..self.device_count()?).contains(&ordinal);
        Status::InvalidDevice.unless(exists, "no device has this ordinal")?;
        Ok(&self.devices[ordinal as usize])
    }

    /// The compute capability of an NVIDIA device.
    pub fn capability(&mut self, ordinal: i32) -> Result<(i32, i32)> {
        Ok(capability(&self.device(ordinal)?.target).unwrap_or_default())
    }

    /// A device's primary context, retained or not.
    pub fn primary(&mut self, ordinal: i32) -> Result<Handle> {
        Ok(self.device(ordinal)?.primary)
    }

    /// Takes a reference to a device's primary context.
    pub fn retain_primary(&mut self, ordinal: i32) -> Result<Handle> {
        let primary = self.primary(ordinal)?;
        self.contexts.get(primary)?.references += 1;
        Ok(primary)
    }

    /// Creates a context, and makes it current.
    pub fn create_context(&mut self, ordinal: i32) -> Result<Handle> {
        self.device(ordinal)?;
        let context = Context { device: ordinal as usize, references: 1, ..Context::default() };
        let context = self.contexts.add(context);
        self.push_context(context).map(|()| context)
    }

    pub(crate) fn context(&mut self, handle: Handle) -> Result<&mut Context> {
        self.device_count()?;
        let is_hip = self.is_hip();
        let context = self.contexts.get(handle);
        let context = context.map_err(|refusal| Status::InvalidContext.because(refusal.reason))?;
        Status::ContextDestroyed.unless(is_hip || context.references > 0, "the context is gone")?;
        Ok(context)
    }

    pub(crate) fn device_of(&mut self, context: Handle) -> Result<&Device> {
        let device = self.context(context)?.device;
        Ok(&self.devices[device])
    }

    /// The top of the thread's stack, whether or not it can be used.
    pub fn top_context(&mut self) -> Result<Option<Handle>> {
        self.device_count()?;
        let first = self.is_hip().then(|| self.devices[0].primary);
        Ok(self.thread().contexts.last().copied().or(first))
    }

    pub(crate) fn current(&mut self) -> Result<Handle> {
        let none = || Status::InvalidContext.because("the thread has no current context");
        let current = self.top_context()?.ok_or_else(none)?;
        self.context(current).map(|_| current)
    }

    /// The ordinal of the current context's device.
    pub fn current_device(&mut self) -> Result<i32> {
        let current = self.current()?;
        Ok(self.context(current)?.device as i32)
    }

    /// Makes a context current, above the one that is.
    pub fn push_context(&mut self, context: Handle) -> Result {
        self.context(context)?;
        self.thread().contexts.push(context);
        Ok(())
    }

    /// Undoes a push.
    pub fn pop_context(&mut self) -> Result<Handle> {
        self.device_count()?;
        let popped = self.thread().contexts.pop();
        popped.ok_or_else(|| Status::InvalidContext.because("the thread has no context to pop"))
    }

    /// Replaces the top of the thread's stack; null pops it.
    pub fn set_context(&mut self, context: Handle) -> Result {
        self.device_count()?;
        if context != 0 {
            self.context(context)?;
        }
        let stack = &mut self.thread().contexts;
        stack.pop();
        stack.extend((context != 0).then_some(context));
        Ok(())
    }

    /// Whether a device can reach another's memory: here, if they are two of one target.
    pub fn can_access_peer(&mut self, device: i32, peer: i32) -> Result<bool> {
        let target = self.device(device)?.target.clone();
        Ok(self.device(peer)?.target == target && device != peer)
    }

    /// Lets the current context reach the memory of `peer`, and not the reverse.
    pub fn enable_peer(&mut self, peer: Handle, flags: u32) -> Result {
        let (current, device) = (self.current()?, self.current_device()?);
        let peer_device = self.context(peer)?.device as i32;
        Status::InvalidValue.unless(flags == 0, "the flags must be zero")?;
        let refusal = match (self.is_hip(), peer == current) {
            (true, _) => Status::InvalidDevice,
            (false, true) => Status::InvalidContext,
            (false, false) => Status::PeerUnsupported,
        };
        refusal.unless(self.can_access_peer(device, peer_device)?, "the devices are not peers")?;
        let peers = &mut self.context(current)?.peers;
        Status::PeerEnabled.unless(!peers.contains(&peer), "access is enabled already")?;
        peers.push(peer);
        Ok(())
    }
}

impl Driver {
    /// Drops a reference to a device's primary context. The last one resets it.
    pub fn release_primary(&mut self, ordinal: i32) -> Result {
        let primary = self.primary(ordinal)?;
        let is_retained = self.contexts.get(primary)?.references > 0;
        Status::InvalidContext.unless(is_retained, "the context is not retained")?;
        self.release(primary)
    }

    /// Destroys a context from [`State::create_context`], and pops it if it is current.
    pub fn destroy_context(&mut self, context: Handle) -> Result {
        let is_primary = self.device_of(context)?.primary == context;
        Status::InvalidContext.unless(!is_primary, "a primary context cannot be destroyed")?;
        self.thread().contexts.pop_if(|top| *top == context);
        self.release(context)
    }

    fn release(&mut self, handle: Handle) -> Result {
        if self.context(handle)?.references == 1 {
            self.drain_device(handle)?;
        }
        let context = self.context(handle)?;
        context.references -= 1;
        if context.references > 0 {
            return Ok(());
        }
        *context = Context { device: context.device, ..Context::default() };
        self.contexts.values_mut().for_each(|other| other.peers.retain(|&peer| peer != handle));
        let before = self.objects();
        self.allocations.retain(|_, allocation| allocation.context != handle);
        self.streams.retain(|stream| stream.context != handle);
        self.events.retain(|event| event.context != handle);
        self.graphs.retain(|graph| graph.context != handle);
        self.executables.retain(|executable| executable.context != handle);
        self.modules.retain(|module| module.context != handle);
        self.abandoned += before - self.objects();
        Ok(())
    }
}
