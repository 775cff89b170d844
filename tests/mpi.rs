//! An MPI that the engine has started, and ends.

use std::time::Duration;

use moeity::backend::Cpu;
use moeity::collective::mpi_world;
use mpi::environment::{Threading, initialize_with_threading};

#[test]
#[ignore = "needs mpirun, under which .ci/steps/mpi runs it"]
fn calls_fail_once_the_engine_has_finalised_mpi() {
    let (engine, _) = initialize_with_threading(Threading::Multiple).unwrap();
    let (world, stream) = (mpi_world().unwrap(), Cpu::new().backend().unwrap().stream().unwrap());
    let gather = || world.all_gather(&stream, &[7], Duration::MAX);
    assert_eq!(gather().unwrap(), [7]);
    let error = std::thread::scope(|scope| {
        let caller = scope.spawn(|| std::iter::repeat_with(gather).find_map(Result::err));
        drop(engine);
        caller.join().unwrap().unwrap()
    });
    assert!(error.to_string().contains("has ended"), "{error}");
    assert!(mpi_world().is_err());
}
