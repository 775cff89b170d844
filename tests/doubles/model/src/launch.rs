//! What a launch must satisfy, and running it.

use std::ffi::c_void;
use std::ops::Range;
use std::slice;
use std::sync::Arc;

use moeity_kernels::{Kernel, Launch};
use moeity_sim::MatrixCores;

use crate::memory::Allocation;
use crate::module::Function;
use crate::queue::{Action, Work};
use crate::state::State;
use crate::{Handle, Residence, Result, Status, counting};

/// The two ways in which a launch passes its arguments.
#[derive(Clone, Copy, Debug)]
pub struct Arguments {
    /// A pointer to each argument.
    pub pointers: *const *const c_void,
    /// A list that names a buffer and its size.
    pub extra: *const usize,
}

/// A launch that has been accepted, with its own copy of the argument.
#[derive(Clone)]
pub(crate) struct Accepted {
    pub module: Handle,
    pub kernel: Kernel,
    pub ptx: Option<Arc<moeity_ptx::Kernel>>,
    pub cores: MatrixCores,
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    pub argument: Vec<u64>,
}

impl Accepted {
    /// Runs the kernel's PTX, which may touch only `global`, or else its simulation.
    ///
    /// # Safety
    ///
    /// The memory that the argument leads to is valid during the call.
    pub unsafe fn run(&self, seed: u64, global: &[Range<usize>]) -> Result {
        let &Self { kernel, cores, blocks, threads, shared_bytes, .. } = self;
        // SAFETY: the words hold the kernel's argument, and our caller covers the rest.
        let ended = unsafe {
            let start = self.argument.as_ptr().cast();
            let argument = slice::from_raw_parts(start, kernel.argument_bytes());
            if let Some(ptx) = &self.ptx {
                counting::run(
                    ptx,
                    &moeity_ptx::Launch { blocks, threads, shared_bytes, argument, global, seed },
                )
            } else {
                let launch = Launch { kernel, blocks, threads, shared_bytes, argument };
                moeity_sim::execute_on(cores, seed, &launch).map_err(|error| error.to_string())
            }
        };
        ended.map_err(|reason| Status::LaunchFailed.because(reason))
    }
}

impl State {
    /// All the memory that a context's kernels can touch, in ascending order.
    pub(crate) fn global_memory(&mut self, context: Handle) -> Vec<Range<usize>> {
        let all = Vec::from_iter(self.allocations.values().cloned());
        let reached = all.iter().filter(|it| self.reaches(context, it).unwrap_or(false));
        reached.map(|it| it.address..it.address + it.bytes).collect()
    }

    /// Checks and queues a launch.
    ///
    /// # Safety
    ///
    /// `arguments` are as `cuLaunchKernel` or `hipModuleLaunchKernel` documents them.
    pub unsafe fn launch(
        &mut self,
        function: Handle,
        [grid, block]: [[u32; 3]; 2],
        shared_bytes: u32,
        stream: Handle,
        arguments: Arguments,
    ) -> Result {
        let (context, stream) = (self.current()?, self.resolve_stream(stream)?);
        let function = self.functions.get(function)?.clone();
        let owners =
            [self.modules.get(function.module)?.context, self.streams.get(stream)?.context];
        let reason = "the function or the stream is not the current context's";
        Status::InvalidHandle.unless(owners == [context; 2], reason)?;
        self.check_shape(context, &function, [grid, block], shared_bytes)?;

        let Function { module, entry, ptx, .. } = function;
        let kernel = Kernel::ALL.iter().copied().find(|kernel| kernel.name() == entry.name);
        let kernel = kernel.ok_or_else(|| Status::NotSupported.because("no such simulation"))?;
        let bytes = kernel.argument_bytes();
        if entry.arguments != [bytes as u32] {
            let reason = format!("the image takes {:?} bytes, the host {bytes}", entry.arguments);
            return Err(Status::InvalidValue.because(reason));
        }
        // SAFETY: the caller's promise, for a kernel with one argument of that size.
        let argument = unsafe { self.read_argument(arguments, bytes) }?;
        let memory = self.named_memory(context, kernel, &argument)?;
        let target = self.device_of(context)?.target.parse();
        let cores = MatrixCores::of(target.expect("a device has a known target"));
        let (blocks, threads) = (grid[0], block[0]);
        let launch =
            Accepted { module, kernel, ptx, cores, blocks, threads, shared_bytes, argument };
        self.submit(stream, Work { action: Action::Launch(launch), memory })
    }

    fn check_shape(
        &mut self,
        context: Handle,
        function: &Function,
        [grid, block]: [[u32; 3]; 2],
        shared_bytes: u32,
    ) -> Result {
        let ([blocks, 1, 1], [threads, 1, 1]) = (grid, block) else {
            return Err(Status::InvalidValue.because("the kernels have one dimension"));
        };
        let invalid = Status::InvalidValue;
        invalid.unless((1..1 << 31).contains(&blocks), "a grid has 1 to 2^31 - 1 blocks")?;
        invalid.unless((1..=1024).contains(&threads), "a block has 1 to 1,024 threads")?;
        invalid.unless(threads <= function.entry.max_threads, "above the launch bound")?;
        invalid.unless(shared_bytes <= function.dynamic_bytes, "too much shared memory")?;
        let is_counted = !self.is_hip() || blocks.checked_mul(threads).is_some();
        invalid.unless(is_counted, "HIP counts a grid's threads in 32 bits")?;
        let limits = self.device_of(context)?.limits;
        let waves = limits.resident_waves(&function.entry, threads, shared_bytes);
        Status::OutOfResources.unless(waves > 0, "a block's registers do not fit")
    }

    unsafe fn read_argument(&self, arguments: Arguments, bytes: usize) -> Result<Vec<u64>> {
        const BUFFER_POINTER: usize = 1;
        const BUFFER_SIZE: usize = 2;
        let Arguments { pointers, extra } = arguments;
        let invalid = Status::InvalidValue;
        invalid.unless(pointers.is_null() != extra.is_null(), "pass kernelParams or extra")?;
        let mut argument = vec![0u64; bytes.div_ceil(8)];
        // SAFETY: each entry of a list is read only if those before it say that it exists.
        unsafe {
            let source = if extra.is_null() {
                pointers.read().cast::<u8>()
            } else {
                let end = if self.is_hip() { 3 } else { 0 };
                let keys = [(0, BUFFER_POINTER), (2, BUFFER_SIZE), (4, end)];
                let is_known = keys.into_iter().all(|(at, key)| extra.add(at).read() == key);
                invalid.unless(is_known, "extra is not a buffer, its size and the end")?;
                let size = extra.cast::<*const usize>().add(3).read().read();
                invalid.unless(size == bytes, "the buffer's size is not the image's")?;
                extra.cast::<*const u8>().add(1).read()
            };
            invalid.unless(!source.is_null(), "the argument is null")?;
            source.copy_to_nonoverlapping(argument.as_mut_ptr().cast(), bytes);
        }
        Ok(argument)
    }

    /// The allocations that the argument points into. Hardware would fault only when the kernel
    /// ran; refusing now names the launch.
    fn named_memory(
        &mut self,
        context: Handle,
        kernel: Kernel,
        argument: &[u64],
    ) -> Result<Vec<Arc<Allocation>>> {
        let mut memory = Vec::new();
        for offset in kernel.pointer_offsets() {
            let address = argument[offset / 8] as usize;
            if address == 0 {
                continue;
            }
            let refuse = |what| {
                let reason = format!("byte {offset} of {}'s argument points {what}", kernel.name());
                Status::IllegalAddress.because(reason)
            };
            let allocation = self.allocation_at(address).cloned();
            let allocation = allocation.ok_or_else(|| refuse("into no live allocation"))?;
            if !self.reaches(context, &allocation)? {
                return Err(refuse("into another context, without peer access"));
            }
            let is_stale = match allocation.residence {
                Residence::Device { coherent } => !coherent && allocation.context != context,
                Residence::Host { coherent } => !coherent,
            };
            if is_stale && kernel.role().meets_peers() {
                return Err(refuse("to remote memory that is not coherent while kernels run"));
            }
            memory.push(allocation);
        }
        Ok(memory)
    }
}
