//! The doubles refuse what the real drivers refuse or leave undefined.

use moeity::{Error, Layout, Moe, Sort};
use moeity_double_model::Status;
use moeity_gpu::{Images, Target};
use moeity_kernels::Family;

use crate::*;

#[track_caller]
fn is_refused<T: std::fmt::Debug>(result: Result<T>, status: Status) {
    assert!(
        matches!(result, Err(Error::Driver { code, .. }) if code == status as i32),
        "{result:?}"
    );
}

#[test]
#[ignore = "needs the doubles"]
fn a_capture_forbids_allocating_and_waiting() {
    on_each_double(|double| {
        let stream = double.open(0).unwrap().stream().unwrap();
        // SAFETY: no graph comes of either.
        unsafe {
            is_refused(
                stream.capture(|| Buffer::new(&stream, 16).map(drop)),
                Status::CaptureUnsupported,
            );
            is_refused(stream.capture(|| stream.synchronize()), Status::CaptureUnsupported);
        }
    });
}

#[test]
#[ignore = "needs the doubles"]
fn a_launch_may_name_only_live_memory_that_its_device_reaches() {
    on_each_double(|double| {
        let [ours, theirs] = [0, 3].map(|ordinal| double.open(ordinal).unwrap().stream().unwrap());
        let (moe, mut counts) =
            (Moe::plan(ours.backend(), &spec()).unwrap(), Buffer::new(&ours, 8).unwrap());
        let (host, remote) = ([0_i32; 2], Buffer::from_slice(&theirs, &[0_i32; 2]).unwrap());
        for address in [host.as_ptr() as u64, remote.view(F32, 0, 0).unwrap().address()] {
            // SAFETY: the double refuses the launch.
            let ids = unsafe { View::from_raw(address, moeity::DType::I32, 1, 2, 2) }.unwrap();
            let sort = Sort::new(Layout::sorted())
                .counts(counts.view_mut(moeity::DType::I32, 1, 2).unwrap());
            is_refused(moe.sort(&ours, ids, None, sort), Status::IllegalAddress);
        }
    });
}

#[test]
#[ignore = "needs the doubles"]
fn an_image_must_suit_the_card_and_a_launch_the_image() {
    on_each_double(|double| {
        let backend = double.open(0).unwrap();
        let image = |target: &str| {
            Images::new(target.parse::<Target>().unwrap(), 13, &[])
                .unwrap()
                .get(&[Family::Count.kernel()])
                .unwrap()
                .remove(0)
        };
        let (right, wrong) = (
            image(&backend.info().target),
            image(if double.is_cuda { "sm_80" } else { "gfx1100" }),
        );
        let [mut module, mut function] = [0_usize; 2];
        let load = |image: &[u8], module: *mut usize| {
            raw!(double, "cuModuleLoadData" | "hipModuleLoadData"(module, image.as_ptr()))
        };
        if double.is_cuda {
            assert_eq!(load(&right, &raw mut module), Status::InvalidContext as i32);
        }
        let mut inside = || {
            assert_eq!(load(&wrong, &raw mut module), Status::NoBinaryForGpu as i32);
            assert_eq!(load(&[0; 64], &raw mut module), Status::InvalidImage as i32);
            assert_eq!(load(&right, &raw mut module), 0);
            let mut find = |name: &std::ffi::CStr| {
                raw!(
                    double,
                    "cuModuleGetFunction"
                        | "hipModuleGetFunction"(&raw mut function, module, name.as_ptr())
                )
            };
            assert_eq!((find(c"moeity_sort"), find(c"moeity_count")), (Status::NotFound as i32, 0));

            let argument = [0_u64; 128];
            let launch = |threads: u32, shared: u32, bytes: usize| {
                let extra = [
                    1,
                    argument.as_ptr() as usize,
                    2,
                    &raw const bytes as usize,
                    if double.is_cuda { 0 } else { 3 },
                ];
                raw!(
                    double,
                    "cuLaunchKernel"
                        | "hipModuleLaunchKernel"(
                            function,
                            1,
                            1,
                            1,
                            threads,
                            1,
                            1,
                            shared,
                            0,
                            0,
                            extra.as_ptr()
                        )
                )
            };
            let (bytes, refused) =
                (Family::Count.kernel().argument_bytes(), Status::InvalidValue as i32);
            assert_eq!(
                [launch(1024, 0, bytes), launch(64, 100 << 10, bytes), launch(64, 0, bytes - 8)],
                [refused; 3]
            );
            assert_eq!(launch(64, 0, bytes), 0);
            assert_eq!(raw!(double, "cuModuleUnload" | "hipModuleUnload"(module)), 0);
            Ok(())
        };
        backend.runtime().with_device(&mut inside).unwrap();
    });
}
