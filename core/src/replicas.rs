use crate::limits::at_most;
use crate::ops::{ReplicaTable, stamp};
use crate::{Buffer, DType, Error, Placement, Result, Stream};

/// One rank's copy of a [`Placement`], in the backend's memory. `docs/rebalancing.md` is the manual.
///
/// [`Sort::replicas`](crate::Sort::replicas) and [`Dispatch::replicas`](crate::Dispatch::replicas)
/// share each expert's rows among its slots by it.
#[derive(Debug)]
pub struct Replicas {
    placement: Placement,
    rank: usize,
    tables: Buffer,
}

impl Replicas {
    /// Allocates the tables of `rank`, tied to `stream`.
    pub fn new(stream: &Stream, placement: &Placement, rank: usize) -> Result<Self> {
        at_most("the rank", rank, placement.topology().ranks() - 1)?;
        let tables = Buffer::from_slice(stream, &tables(placement))?;
        Ok(Self { placement: placement.clone(), rank, tables })
    }

    /// Changes the tables in place, after the work queued so far, and waits. Captured graphs follow.
    ///
    /// Every rank does so between the same two steps, once its slots hold the new weights.
    pub fn update(&mut self, placement: &Placement) -> Result<()> {
        let sizes = |it: &Placement| (it.layers(), it.experts(), it.topology());
        if sizes(placement) != sizes(&self.placement) {
            let reason = "must keep the layers, the experts and the topology of the first";
            return Err(Error::invalid("placement", reason));
        }
        let (words, stream) = (tables(placement), self.tables.stream().clone());
        stream.write(self.tables.view_mut(DType::U32, 1, words.len())?, &words)?;
        self.placement.clone_from(placement);
        Ok(())
    }

    /// The placement in force.
    pub fn placement(&self) -> &Placement {
        &self.placement
    }

    /// The rank whose tables these are.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The table of `layer`, for a call on `stream` among `experts` experts.
    pub(crate) fn table(
        &self,
        stream: &Stream,
        layer: usize,
        experts: usize,
    ) -> Result<ReplicaTable> {
        stream.admit("replicas", self.tables.stream().place())?;
        at_most("the layer of the replicas", layer, self.placement.layers() - 1)?;
        if self.placement.experts() != experts {
            let reason = format!("place {} experts, not {experts}", self.placement.experts());
            return Err(Error::invalid("replicas", reason));
        }
        let address =
            self.tables.address.offset(self.tables.bytes() / self.placement.layers() * layer);
        Ok(ReplicaTable { address, experts, topology: self.placement.topology(), rank: self.rank })
    }
}

fn tables(placement: &Placement) -> Vec<u32> {
    let mut words = Vec::new();
    for row in placement.rows() {
        let mut slots: Vec<u32> = (0..row.len() as u32).collect();
        slots.sort_by_key(|&slot| row[slot as usize]);
        let mut header = [0; stamp::WORDS];
        let fingerprint = fingerprint(row, placement.topology().nodes());
        header[stamp::FINGERPRINT..][..2]
            .copy_from_slice(&bytemuck::cast::<_, [u32; 2]>(fingerprint));
        words.extend(header);
        let first = |expert| slots.partition_point(|&slot| row[slot as usize] < expert) as u32;
        words.extend((0..=placement.experts() as u32).map(first));
        words.extend(slots);
    }
    words
}

/// FNV-1a, which unlike the standard library's hash is the same in every build.
fn fingerprint(row: &[u32], nodes: usize) -> u64 {
    let bytes = row.iter().copied().chain([nodes as u32]).flat_map(u32::to_le_bytes);
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}
