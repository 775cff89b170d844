//! A `libcuda.so.1` that runs launches on the simulator. It exports only functions of CUDA 12.0,
//! with the signatures and constants of `cuda.h`. It is its own `libnccl.so.2` too, and an NVRTC
//! whose images it runs as PTX.

mod nvrtc;

use std::ffi::{c_char, c_int, c_uint, c_void};

use moeity_double_model::{
    Arguments, Device, Direction, Handle, IpcHandle, Out, Residence, Result, Status,
    collective_points, control_points, entry_points,
};

control_points!();
collective_points!(Cuda);

entry_points! { Cuda, driver:
    Starts fn cuInit(flags: c_uint) {
        Status::InvalidValue.unless(flags == 0, "the flags must be zero")?;
        driver.initialize()
    }
    Starts fn cuDriverGetVersion(out: Out<c_int>) { out.set(driver.version()) }
    Starts fn cuGetErrorName(code: c_int, out: Out<*const c_char>) { name_error(code, out) }
    Starts fn cuGetErrorString(code: c_int, out: Out<*const c_char>) { name_error(code, out) }

    Starts fn cuDeviceGetCount(out: Out<c_int>) { out.set(driver.device_count()?) }
    Starts fn cuDeviceGet(out: Out<c_int>, ordinal: c_int) {
        driver.device(ordinal)?;
        out.set(ordinal)
    }
    Starts fn cuDeviceGetName(out: Out<c_char>, capacity: c_int, device: c_int) {
        out.set_text(capacity, &driver.device(device)?.name())
    }
    Starts fn cuDeviceGetAttribute(out: Out<c_int>, attribute: c_uint, device: c_int) {
        const MULTIPROCESSOR_COUNT: c_uint = 16;
        const UNIFIED_ADDRESSING: c_uint = 41;
        const COMPUTE_CAPABILITY_MAJOR: c_uint = 75;
        const COMPUTE_CAPABILITY_MINOR: c_uint = 76;
        let (major, minor) = driver.capability(device)?;
        out.set(match attribute {
            MULTIPROCESSOR_COUNT => Device::PROCESSORS,
            UNIFIED_ADDRESSING => 1,
            COMPUTE_CAPABILITY_MAJOR => major,
            COMPUTE_CAPABILITY_MINOR => minor,
            _ => return Err(Status::InvalidValue.because("an attribute that is not modelled")),
        })
    }
    Starts fn cuDeviceCanAccessPeer(out: Out<c_int>, device: c_int, peer: c_int) {
        out.set(driver.can_access_peer(device, peer)?.into())
    }

    Starts fn cuDevicePrimaryCtxRetain(out: Out<Handle>, device: c_int) {
        out.set(driver.retain_primary(device)?)
    }
    Ends fn cuDevicePrimaryCtxRelease_v2(device: c_int) { driver.release_primary(device) }
    Starts fn cuCtxCreate_v2(out: Out<Handle>, _flags: c_uint, device: c_int) {
        out.set(driver.create_context(device)?)
    }
    Ends fn cuCtxDestroy_v2(context: Handle) { driver.destroy_context(context) }
    Starts fn cuCtxGetCurrent(out: Out<Handle>) { out.set(driver.top_context()?.unwrap_or(0)) }
    Starts fn cuCtxSetCurrent(context: Handle) { driver.set_context(context) }
    Starts fn cuCtxPushCurrent_v2(context: Handle) { driver.push_context(context) }
    Starts fn cuCtxPopCurrent_v2(out: Out<Handle>) { out.offer(driver.pop_context()?) }
    Starts fn cuCtxGetDevice(out: Out<c_int>) { out.set(driver.current_device()?) }
    Starts fn cuCtxEnablePeerAccess(peer: Handle, flags: c_uint) { driver.enable_peer(peer, flags) }
    Ends fn cuCtxSynchronize() { driver.synchronize_context() }

    Starts fn cuMemAlloc_v2(out: Out<usize>, bytes: usize) {
        out.set(driver.allocate(bytes, Residence::Device { coherent: true })?)
    }
    Starts fn cuMemHostAlloc(out: Out<usize>, bytes: usize, flags: c_uint) {
        // Write-combined memory (4) has another address on the device.
        Status::InvalidValue.unless(flags < 4, "flags other than PORTABLE and DEVICEMAP")?;
        out.set(driver.allocate(bytes, Residence::Host { coherent: true })?)
    }
    Starts fn cuMemHostGetDevicePointer_v2(out: Out<usize>, address: usize, flags: c_uint) {
        out.set(driver.mapped_address(address, flags)?)
    }
    Ends fn cuMemFree_v2(address: usize) { driver.free(address, false) }
    Ends fn cuMemFreeHost(address: usize) { driver.free(address, true) }
    Starts fn cuIpcGetMemHandle(out: Out<IpcHandle>, address: usize) { out.set(driver.export(address)?) }
    Starts fn cuIpcOpenMemHandle_v2(out: Out<usize>, handle: IpcHandle, flags: c_uint) {
        out.set(driver.import(handle, flags)?)
    }
    Starts fn cuMemGetAddressRange_v2(base: Out<usize>, bytes: Out<usize>, address: usize) {
        driver.address_range(address, base, bytes)
    }
    Ends fn cuIpcCloseMemHandle(address: usize) { driver.close_import(address) }
    Starts fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, bytes: usize, stream: Handle) {
        driver.copy(stream, (to, from), bytes, Direction::HostToDevice)
    }
    Starts fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, bytes: usize, stream: Handle) {
        driver.copy(stream, (to, from), bytes, Direction::DeviceToHost)
    }
    Starts fn cuMemcpyDtoDAsync_v2(to: usize, from: usize, bytes: usize, stream: Handle) {
        driver.copy(stream, (to, from), bytes, Direction::DeviceToDevice)
    }
    Starts fn cuMemcpyAsync(to: usize, from: usize, bytes: usize, stream: Handle) {
        driver.copy(stream, (to, from), bytes, Direction::Inferred)
    }
    Starts fn cuMemsetD8Async(to: usize, byte: u8, bytes: usize, stream: Handle) {
        driver.fill(stream, to, byte, bytes)
    }

    Starts fn cuStreamCreate(out: Out<Handle>, flags: c_uint) {
        out.set(driver.create_stream(flags)?)
    }
    Ends fn cuStreamDestroy_v2(stream: Handle) { driver.destroy_stream(stream) }
    Starts fn cuStreamQuery(stream: Handle) { driver.query_stream(stream) }
    Ends fn cuStreamSynchronize(stream: Handle) { driver.synchronize_stream(stream) }
    Starts fn cuEventCreate(out: Out<Handle>, flags: c_uint) { out.set(driver.create_event(flags)?) }
    Ends fn cuEventDestroy_v2(event: Handle) { driver.destroy_event(event) }
    Starts fn cuEventRecord(event: Handle, stream: Handle) { driver.record(event, stream) }
    Starts fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint) { driver.queue_wait(stream, event, flags) }
    Ends fn cuEventSynchronize(event: Handle) { driver.synchronize_event(event) }
    Starts fn cuEventElapsedTime(out: Out<f32>, start: Handle, end: Handle) {
        out.set(driver.elapsed(start, end)?)
    }

    Starts fn cuStreamBeginCapture_v2(stream: Handle, mode: c_uint) {
        driver.begin_capture(stream, mode)
    }
    Starts fn cuThreadExchangeStreamCaptureMode(mode: Out<c_uint>) { driver.exchange_capture_mode(mode) }
    Starts fn cuStreamIsCapturing(stream: Handle, out: Out<c_uint>) {
        out.set(driver.capture_status(stream)?)
    }
    Ends fn cuStreamEndCapture(stream: Handle, out: Out<Handle>) { driver.end_capture(stream, out) }
    Starts fn cuGraphInstantiateWithFlags(out: Out<Handle>, graph: Handle, flags: u64) {
        out.set(driver.instantiate(graph, flags)?)
    }
    Starts fn cuGraphLaunch(graph: Handle, stream: Handle) { driver.launch_graph(graph, stream) }
    Ends fn cuGraphDestroy(graph: Handle) { driver.destroy_graph(graph) }
    Ends fn cuGraphExecDestroy(graph: Handle) { driver.destroy_executable(graph) }

    Starts fn cuModuleLoadData(out: Out<Handle>, image: *const u8) {
        // SAFETY: the C function's contract.
        out.set(unsafe { driver.load_module(image) }?)
    }
    Ends fn cuModuleUnload(module: Handle) { driver.unload_module(module) }
    Starts fn cuModuleGetFunction(out: Out<Handle>, module: Handle, name: *const c_char) {
        // SAFETY: the C function's contract.
        out.set(unsafe { driver.find_function(module, name) }?)
    }
    Starts fn cuFuncGetAttribute(out: Out<c_int>, attribute: c_uint, function: Handle) {
        out.set(driver.function_attribute(function, attribute)?)
    }
    Starts fn cuFuncSetAttribute(function: Handle, attribute: c_uint, value: c_int) {
        const MAX_DYNAMIC_SHARED_SIZE_BYTES: c_uint = 8;
        let is_known = attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES;
        Status::InvalidValue.unless(is_known, "an attribute that is not modelled")?;
        driver.allow_shared(function, value)
    }
    Starts fn cuLaunchKernel(
        function: Handle,
        grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint,
        shared_bytes: c_uint,
        stream: Handle,
        pointers: *const *const c_void,
        extra: *const usize,
    ) {
        let shape = [[grid_x, grid_y, grid_z], [block_x, block_y, block_z]];
        // SAFETY: the C function's contract.
        unsafe { driver.launch(function, shape, shared_bytes, stream, Arguments { pointers, extra }) }
    }
}

fn name_error(code: c_int, out: Out<*const c_char>) -> Result {
    let name = Status::names(code).map(|[cuda, _]| cuda.as_ptr());
    out.set(name.unwrap_or(std::ptr::null()))?;
    Status::InvalidValue.unless(name.is_some(), "an unknown code")
}
