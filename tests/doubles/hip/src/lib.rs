//! A `libamdhip64.so` that runs launches on the simulator, with the signatures and constants of
//! ROCm 6's `hip_runtime_api.h`. It is its own `librccl.so.1` too.

use std::ffi::{c_char, c_int, c_uint, c_void};

use moeity_double_model::{
    Arguments, Device, Direction, Driver, Handle, IpcHandle, Out, Residence, Status,
    collective_points, control_points, entry_points,
};

control_points!();
collective_points!(Hip);

entry_points! { Hip, driver:
    Starts fn hipInit(flags: c_uint) {
        Status::InvalidValue.unless(flags == 0, "the flags must be zero")?;
        driver.initialize()
    }
    Starts fn hipRuntimeGetVersion(out: Out<c_int>) { out.set(driver.version()) }

    Starts fn hipGetDeviceCount(out: Out<c_int>) { out.set(driver.device_count()?) }
    Starts fn hipGetDevice(out: Out<c_int>) { out.set(driver.current_device()?) }
    Starts fn hipSetDevice(device: c_int) {
        let context = driver.primary(device)?;
        driver.set_context(context)
    }
    Starts fn hipGetDevicePropertiesR0600(out: Out<Properties>, device: c_int) {
        out.set(properties(driver.device(device)?))
    }
    Starts fn hipDeviceGetAttribute(out: Out<c_int>, attribute: c_uint, device: c_int) {
        const MULTIPROCESSOR_COUNT: c_uint = 63;
        const WARP_SIZE: c_uint = 87;
        const WALL_CLOCK_KILOHERTZ: c_uint = 10_017;
        let lanes = driver.device(device)?.limits.lanes;
        out.set(match attribute {
            MULTIPROCESSOR_COUNT => Device::PROCESSORS,
            WARP_SIZE => lanes as c_int,
            WALL_CLOCK_KILOHERTZ => (Device::CLOCK_RATE / 1000) as c_int,
            _ => return Err(Status::InvalidValue.because("an attribute that is not modelled")),
        })
    }
    Starts fn hipDeviceCanAccessPeer(out: Out<c_int>, device: c_int, peer: c_int) {
        out.set(driver.can_access_peer(device, peer)?.into())
    }
    Starts fn hipDeviceEnablePeerAccess(peer: c_int, flags: c_uint) {
        let peer = driver.primary(peer)?;
        driver.enable_peer(peer, flags)
    }
    Ends fn hipDeviceSynchronize() { driver.synchronize_context() }

    Starts fn hipMalloc(out: Out<usize>, bytes: usize) {
        out.set(driver.allocate(bytes, Residence::Device { coherent: false })?)
    }
    Starts fn hipExtMallocWithFlags(out: Out<usize>, bytes: usize, flags: c_uint) {
        const FINE_GRAINED: c_uint = 1;
        const UNCACHED: c_uint = 3;
        let coherent = matches!(flags, FINE_GRAINED | UNCACHED);
        Status::InvalidValue.unless(coherent || flags == 0, "flags that are not modelled")?;
        out.set(driver.allocate(bytes, Residence::Device { coherent })?)
    }
    Starts fn hipHostMalloc(out: Out<usize>, bytes: usize, flags: c_uint) {
        const PORTABLE: c_uint = 1;
        const MAPPED: c_uint = 2;
        const COHERENT: c_uint = 1 << 30;
        const NON_COHERENT: c_uint = 1 << 31;
        let is_known = matches!(flags & !(PORTABLE | MAPPED), 0 | COHERENT | NON_COHERENT);
        Status::InvalidValue.unless(is_known, "flags that conflict, or are not modelled")?;
        let coherent = flags & NON_COHERENT == 0 && flags != PORTABLE;
        out.set(driver.allocate(bytes, Residence::Host { coherent })?)
    }
    Starts fn hipHostGetDevicePointer(out: Out<usize>, address: usize, flags: c_uint) {
        out.set(driver.mapped_address(address, flags)?)
    }
    Ends fn hipFree(address: usize) { driver.free(address, false) }
    Ends fn hipHostFree(address: usize) { driver.free(address, true) }
    Starts fn hipIpcGetMemHandle(out: Out<IpcHandle>, address: usize) { out.set(driver.export(address)?) }
    Starts fn hipIpcOpenMemHandle(out: Out<usize>, handle: IpcHandle, flags: c_uint) {
        out.set(driver.import(handle, flags)?)
    }
    Starts fn hipMemGetAddressRange(base: Out<usize>, bytes: Out<usize>, address: usize) {
        driver.address_range(address, base, bytes)
    }
    Ends fn hipIpcCloseMemHandle(address: usize) { driver.close_import(address) }
    Starts fn hipMemcpyAsync(to: usize, from: usize, bytes: usize, kind: c_uint, stream: Handle) {
        let direction = match kind {
            1 => Direction::HostToDevice,
            2 => Direction::DeviceToHost,
            3 => Direction::DeviceToDevice,
            4 => Direction::Inferred,
            _ => return Err(Status::InvalidValue.because("a kind that is not modelled")),
        };
        driver.copy(stream, (to, from), bytes, direction)
    }
    Starts fn hipMemsetAsync(to: usize, value: c_int, bytes: usize, stream: Handle) {
        driver.fill(stream, to, value as u8, bytes)
    }

    Starts fn hipStreamCreateWithFlags(out: Out<Handle>, flags: c_uint) {
        out.set(driver.create_stream(flags)?)
    }
    Ends fn hipStreamDestroy(stream: Handle) { driver.destroy_stream(stream) }
    Starts fn hipStreamQuery(stream: Handle) { driver.query_stream(stream) }
    Ends fn hipStreamSynchronize(stream: Handle) { driver.synchronize_stream(stream) }
    Starts fn hipEventCreate(out: Out<Handle>) { out.set(driver.create_event(0)?) }
    Starts fn hipEventCreateWithFlags(out: Out<Handle>, flags: c_uint) {
        out.set(driver.create_event(flags)?)
    }
    Ends fn hipEventDestroy(event: Handle) { driver.destroy_event(event) }
    Starts fn hipEventRecord(event: Handle, stream: Handle) { driver.record(event, stream) }
    Starts fn hipStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint) { driver.queue_wait(stream, event, flags) }
    Ends fn hipEventSynchronize(event: Handle) { driver.synchronize_event(event) }
    Starts fn hipEventElapsedTime(out: Out<f32>, start: Handle, end: Handle) {
        out.set(driver.elapsed(start, end)?)
    }

    Starts fn hipStreamBeginCapture(stream: Handle, mode: c_uint) {
        driver.begin_capture(stream, mode)
    }
    Starts fn hipThreadExchangeStreamCaptureMode(mode: Out<c_uint>) { driver.exchange_capture_mode(mode) }
    Starts fn hipStreamIsCapturing(stream: Handle, out: Out<c_uint>) {
        out.set(driver.capture_status(stream)?)
    }
    Ends fn hipStreamEndCapture(stream: Handle, out: Out<Handle>) { driver.end_capture(stream, out) }
    Starts fn hipGraphInstantiateWithFlags(out: Out<Handle>, graph: Handle, flags: u64) {
        out.set(driver.instantiate(graph, flags)?)
    }
    Starts fn hipGraphLaunch(graph: Handle, stream: Handle) { driver.launch_graph(graph, stream) }
    Ends fn hipGraphDestroy(graph: Handle) { driver.destroy_graph(graph) }
    Ends fn hipGraphExecDestroy(graph: Handle) { driver.destroy_executable(graph) }

    Starts fn hipModuleLoadData(out: Out<Handle>, image: *const u8) {
        // SAFETY: the C function's contract.
        out.set(unsafe { driver.load_module(image) }?)
    }
    Ends fn hipModuleUnload(module: Handle) { driver.unload_module(module) }
    Starts fn hipModuleGetFunction(out: Out<Handle>, module: Handle, name: *const c_char) {
        // SAFETY: the C function's contract.
        out.set(unsafe { driver.find_function(module, name) }?)
    }
    Starts fn hipFuncGetAttribute(out: Out<c_int>, attribute: c_uint, function: Handle) {
        out.set(driver.function_attribute(function, attribute)?)
    }
    Starts fn hipModuleLaunchKernel(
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

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorString(code: c_int) -> *const c_char {
    Status::names(code).map_or(c"unknown error", |[_, hip]| hip).as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn hipGetLastError() -> c_int {
    Driver::lock().take_last_error()
}

/// `hipDeviceProp_tR0600`.
type Properties = [u8; 1472];

/// The fields are placed by `offsetof` on the header, so as not to share the backend's bindings.
fn properties(device: &Device) -> Properties {
    let mut properties = [0; _];
    let mut put = |offset, bytes: &[u8]| properties[offset..][..bytes.len()].copy_from_slice(bytes);
    put(0, device.name().as_bytes());
    put(288, &Device::BYTES.to_ne_bytes());
    put(308, &device.limits.lanes.to_ne_bytes());
    put(388, &Device::PROCESSORS.to_ne_bytes());
    put(1160, device.target.as_bytes());
    properties
}
