//! Ranks that `mpirun` has started.

use super::{HostChannel, Rank, RankArgs, Work};
use crate::failure::{Failure, Result};

pub fn run(args: &RankArgs, work: Work<'_>) -> Result<Option<Vec<Vec<u8>>>> {
    let group = moeity::collective::mpi_world()?;
    let (index, count) = (group.rank(), group.ranks());
    if let Some(ranks) = args.ranks.filter(|&ranks| usize::from(ranks) != count) {
        return Err(Failure::usage(format!("--ranks is {ranks}, but mpirun has started {count}")));
    }
    // mpirun binds each rank to its own cores, so each takes all that it sees.
    let done = args.backend.on_host()?.open().and_then(|backend| {
        work(Rank { index, count, backend, args, channel: HostChannel::Group(&group) })
    });
    let mut ours = match done {
        Ok(bytes) => bytes,
        Err(failure) => {
            // Ending MPI would wait for the others. Without that, mpirun stops them.
            std::mem::forget(group);
            return Err(failure);
        }
    };
    let stream = moeity::backend::reference().stream()?;
    let lengths = group.all_gather(&stream, &(ours.len() as u64).to_le_bytes(), args.deadline)?;
    let lengths = lengths.as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes) as usize);
    ours.resize(lengths.clone().max().unwrap_or(0).max(1), 0);
    let all = group.all_gather(&stream, &ours, args.deadline)?;
    Ok((index == 0).then(|| {
        all.chunks(ours.len()).zip(lengths).map(|(bytes, len)| bytes[..len].into()).collect()
    }))
}
