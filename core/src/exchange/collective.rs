//! Carrying records and returns through a collective library, where peers' memory is out of reach.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::memory::Memory;
use crate::fork::Process;
use crate::ops::{
    Address, Capacities, Collective, Cursor, Delivery, Matrix, Peer, RankSetup, Span, Transfer,
    Wait,
};
use crate::{Buffer, Error, Phase, Result, Stream, lock};

/// A group of ranks in NCCL, RCCL or MPI. Clones are the same group.
///
/// Exchanges may share one if every rank makes its calls on them in the same order.
#[derive(Clone)]
pub struct Communicator {
    library: Arc<Mutex<dyn Collective>>,
    rank: usize,
    ranks: usize,
    pub(super) process: Process,
}

impl Communicator {
    /// For transports.
    #[doc(hidden)]
    pub fn new(library: impl Collective, rank: usize, ranks: usize) -> Self {
        Self { library: Arc::new(Mutex::new(library)), rank, ranks, process: Process::current() }
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// Waits, and returns every rank's bytes in rank order. All ranks call it, with as many bytes.
    pub fn all_gather(&self, stream: &Stream, ours: &[u8], deadline: Duration) -> Result<Vec<u8>> {
        let bytes = ours.len();
        self.through_buffers(stream, ours, bytes * self.ranks, deadline, |ours, all| {
            gathering(ours, all, bytes, self.ranks).collect()
        })
    }

    /// Sends `ours[r]` to rank r, waits, and returns what each rank has sent here. All ranks call
    /// it, and the messages may have any lengths.
    pub fn all_to_all(
        &self,
        stream: &Stream,
        ours: &[Vec<u8>],
        deadline: Duration,
    ) -> Result<Vec<Vec<u8>>> {
        if ours.len() != self.ranks {
            let reason = format!("has {} messages for {} ranks", ours.len(), self.ranks);
            return Err(Error::invalid("ours", reason));
        }
        let swap = |bytes: &[u8], sent: &[usize], received: &[usize]| {
            self.through_buffers(stream, bytes, received.iter().sum(), deadline, |from, to| {
                let pairs = spans(from, sent).zip(spans(to, received)).enumerate();
                pairs.map(|(peer, (send, receive))| Transfer { peer, send, receive }).collect()
            })
        };
        let (sent, words) = (Vec::from_iter(ours.iter().map(Vec::len)), vec![8; self.ranks]);
        let lengths: Vec<_> = sent.iter().flat_map(|&len| (len as u64).to_le_bytes()).collect();
        let lengths = swap(&lengths, &words, &words)?;
        let received: Vec<_> =
            lengths.as_chunks().0.iter().map(|&len| u64::from_le_bytes(len) as usize).collect();
        let mut bytes = swap(&ours.concat(), &sent, &received)?.into_iter();
        Ok(received.into_iter().map(|len| bytes.by_ref().take(len).collect()).collect())
    }

    /// Makes the `transfers` from a copy of `ours` to a buffer of `received` bytes, and returns those.
    fn through_buffers(
        &self,
        stream: &Stream,
        ours: &[u8],
        received: usize,
        deadline: Duration,
        transfers: impl FnOnce(Address, Address) -> Vec<Transfer>,
    ) -> Result<Vec<u8>> {
        self.process.check("communicator")?;
        let wait = Wait { deadline, phase: Phase::Counts };
        let (mut ours, mut all) =
            (Buffer::from_slice(stream, ours)?, Buffer::new(stream, received)?);
        let transfers = transfers(ours.address, all.address);
        let mut library = lock(&self.library);
        library.meet_neighbours(stream, wait)?;
        // SAFETY: the spans lie in the two buffers, which wait for the stream or are leaked.
        let done = unsafe { library.all_to_all(stream, &transfers, wait) }
            .and_then(|()| library.wait(stream, wait));
        if library.may_be_stuck() {
            ours.leak();
            all.leak();
        }
        let gathered = done.and_then(|()| all.to_vec())?;
        drop((ours, all));
        library.meet_neighbours(stream, wait).map(|()| gathered)
    }
}

/// Spans of these lengths, one after another.
fn spans(mut next: Address, lengths: &[usize]) -> impl Iterator<Item = Span> {
    lengths.iter().map(move |&bytes| {
        let address = next;
        next = next.offset(bytes);
        Span { address, bytes }
    })
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank, self.ranks)
    }
}

fn gathering(
    ours: Address,
    all: Address,
    bytes: usize,
    ranks: usize,
) -> impl Iterator<Item = Transfer> {
    (0..ranks).map(move |peer| Transfer {
        peer,
        send: Span { address: ours, bytes },
        receive: Span { address: all.offset(peer * bytes), bytes },
    })
}

/// A first row and a number of rows.
#[derive(Clone, Copy, Debug, Default)]
struct Run(usize, usize);

impl Run {
    fn of(self, matrix: Matrix) -> Span {
        Span { address: matrix.row(self.0), bytes: self.1 * matrix.stride * matrix.dtype.size() }
    }

    fn end(self) -> usize {
        self.0 + self.1
    }
}

/// One round's traffic with one peer.
#[derive(Clone, Copy, Debug, Default)]
struct Traffic {
    records_out: Run,
    records_in: Run,
    returns_out: Run,
    returns_in: Run,
}

/// Its methods are called in the order of the protocol, on a stream that admits the exchange.
#[derive(Debug)]
pub(super) struct CollectiveTransport {
    communicator: Communicator,
    memory: Memory,
    traffic: Vec<Traffic>,
    peers: Vec<Peer>,
    /// Ours for each peer and then theirs for us, of this round and of the one before.
    cursors: [Vec<Cursor>; 2],
    transfers: Vec<Transfer>,
}

impl CollectiveTransport {
    pub fn new(communicator: &Communicator, memory: &Memory) -> Self {
        let RankSetup {
            ranks,
            limits: Capacities { max_tokens, padded_returns, .. },
            delivery,
            ..
        } = memory.setup;
        let records = if delivery == Delivery::Padded { max_tokens } else { 0 };
        let padded = |peer| {
            let run = |rows| Run(peer * rows, rows);
            let (records, returns) = (run(records), run(records * padded_returns));
            Traffic {
                records_out: records,
                records_in: records,
                returns_out: returns,
                returns_in: returns,
            }
        };
        let traffic: Vec<_> = (0..ranks).map(padded).collect();
        Self {
            communicator: communicator.clone(),
            memory: *memory,
            peers: traffic.iter().map(|traffic| entry(memory, traffic, 0)).collect(),
            traffic,
            cursors: [(); 2].map(|()| vec![Cursor::default(); 2 * ranks]),
            transfers: Vec::with_capacity(3 * ranks),
        }
    }

    pub fn peers(&self) -> &[Peer] {
        &self.peers
    }

    /// Records in the inbox, holes included.
    pub fn arrived(&self) -> usize {
        self.traffic.last().map_or(0, |last| last.records_in.end())
    }

    pub fn carry_counts(&mut self, stream: &Stream) -> Result<()> {
        let RankSetup { sent, signals, buckets, ranks, .. } = self.memory.setup;
        let (sent_counts, all_counts, count_words) =
            (sent.counts, signals.all_counts, buckets.count_words);
        self.transfers.extend(gathering(sent_counts, all_counts, 4 * count_words, ranks));
        self.flush(stream, Phase::Counts)
    }

    /// Makes a hole of every padded record, before the real ones are written.
    pub fn clear_outbox(&self, stream: &Stream) -> Result<()> {
        if self.memory.setup.delivery != Delivery::Padded {
            return Ok(());
        }
        let headers = self.memory.outbox.headers;
        // SAFETY: the headers are ours, and contiguous.
        unsafe { stream.runtime().fill(stream.raw, headers.address, 0xff, 4 * headers.elements()) }
    }

    pub fn carry_records(&mut self, stream: &Stream, round: usize) -> Result<()> {
        if self.memory.setup.delivery == Delivery::Packed {
            self.swap_cursors(stream, round)?;
            self.measure_traffic()?;
            let peers = bytemuck::cast_slice(&self.peers);
            // SAFETY: the table is ours and this long, and each entry lies within the outbox.
            unsafe { stream.runtime().upload(stream.raw, self.memory.setup.peers, peers) }?;
        }
        for (from, to) in self.memory.outbox.records().zip(self.memory.setup.inbox.records()) {
            self.transfers.extend(self.traffic.iter().enumerate().map(|(peer, traffic)| {
                Transfer {
                    peer,
                    send: traffic.records_out.of(from),
                    receive: traffic.records_in.of(to),
                }
            }));
        }
        self.flush(stream, Phase::Rows)
    }

    pub fn carry_returns(&mut self, stream: &Stream) -> Result<()> {
        self.transfers.extend(self.traffic.iter().enumerate().map(|(peer, traffic)| Transfer {
            peer,
            send: traffic.returns_out.of(self.memory.outbox.returns),
            receive: traffic.returns_in.of(self.memory.setup.inbox.returns),
        }));
        self.flush(stream, Phase::Returns)
    }

    /// Waits for the stream, but no longer than the deadline.
    pub fn wait(&self, stream: &Stream, phase: Phase) -> Result<()> {
        let deadline = self.memory.setup.deadline;
        lock(&self.communicator.library).wait(stream, Wait { deadline, phase })
    }

    pub fn may_be_stuck(&self) -> bool {
        lock(&self.communicator.library).may_be_stuck()
    }

    fn swap_cursors(&mut self, stream: &Stream, round: usize) -> Result<()> {
        let (ours, theirs) = (self.memory.setup.plan.cursors, self.memory.their_cursors);
        self.transfers.extend((0..self.traffic.len()).map(|peer| {
            let bytes = size_of::<Cursor>();
            let span = |table: Address| Span { address: table.offset(peer * bytes), bytes };
            Transfer { peer, send: span(ours), receive: span(theirs) }
        }));
        self.flush(stream, Phase::Counts)?;
        self.wait(stream, Phase::Counts)?;
        if round == 0 {
            self.cursors[0].fill(Cursor::default());
        }
        self.cursors.swap(0, 1);
        let both = bytemuck::cast_slice_mut(&mut self.cursors[0]);
        // SAFETY: their cursors follow ours, in our own memory.
        unsafe { stream.runtime().download(stream.raw, ours, both) }
    }

    fn measure_traffic(&mut self) -> Result<()> {
        let (inbox, outbox, ranks) =
            (self.memory.setup.inbox, self.memory.outbox, self.traffic.len());
        let [now, before] = &self.cursors;
        let asked = |index: usize| now[index].returns.wrapping_sub(before[index].returns) as usize;
        let mut last = Traffic::default();
        for (peer, theirs) in (ranks..2 * ranks).enumerate() {
            let start = now[peer].start as usize;
            last = Traffic {
                records_out: Run(start, now[peer].records as usize),
                records_in: Run(last.records_in.end(), now[theirs].records as usize),
                returns_out: Run(last.returns_out.end(), asked(theirs)),
                returns_in: Run(start + before[peer].returns as usize, asked(peer)),
            };
            if last.records_out.end() > outbox.rows.rows
                || last.records_in.end() > inbox.rows.rows
                || last.returns_out.end() > outbox.returns.rows
                || last.returns_in.end() > inbox.returns.rows
            {
                let reason = format!("is out of step with rank {peer}, whose sizes do not fit");
                return Err(Error::invalid("communicator", reason));
            }
            self.traffic[peer] = last;
            self.peers[peer] = entry(&self.memory, &last, before[theirs].returns);
        }
        Ok(())
    }

    fn flush(&mut self, stream: &Stream, phase: Phase) -> Result<()> {
        let wait = Wait { deadline: self.memory.setup.deadline, phase };
        // SAFETY: every span lies in the exchange's memory, and no two that receive overlap.
        let done =
            unsafe { lock(&self.communicator.library).all_to_all(stream, &self.transfers, wait) };
        self.transfers.clear();
        done
    }
}

fn entry(memory: &Memory, traffic: &Traffic, first_return: u32) -> Peer {
    let Run(first, rows) = traffic.returns_out;
    let returns = memory.outbox.returns.row(first).0;
    Peer { returns, first_return, return_rows: rows as u32, ..memory.outbox.as_peer() }
}
