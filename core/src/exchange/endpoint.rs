//! Setting an exchange up.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::address::{Agreement, fingerprint, this_process};
use super::arena::{Arena, Imported};
use super::collective::CollectiveTransport;
use super::geometry::Geometry;
use super::memory::{Allocations, ArenaParts, Memory, SORT_BYTES_PER_BUCKET};
use super::report::Report;
use super::shared_card::SharedCardBarrier;
use super::{Communicator, Exchange, ExchangeSpec, Holdings, Transport};
use crate::Event;
use crate::fork::Process;
use crate::host::shared::Presence;
use crate::limits::at_most;
use crate::ops::{Address, Delivery, KernelSet, Peer};
use crate::{Buffer, Error, Result, Stream};

/// One rank of an exchange over peer memory, before it knows the others.
///
/// Each rank makes one and hands its [`address`](Self::address) to all ranks, by any means. Then
/// each [`connect`](Self::connect)s. No rank waits for another, so nothing tries the links between
/// GPUs, as [`Exchange::connect`] does.
#[derive(Debug)]
pub struct Endpoint {
    exchange: Exchange,
    own: Arc<Arena>,
    address: Vec<u8>,
}

impl Endpoint {
    /// Loads the kernels, and allocates all that [`ExchangeSpec::size`] says, tied to `stream`.
    pub fn new(stream: &Stream, spec: &ExchangeSpec, rank: usize) -> Result<Self> {
        if Geometry::of(spec)?.delivery != Delivery::Direct {
            let reason = "is a collective, so the exchange is made by Exchange::over";
            return Err(Error::invalid("transport", reason));
        }
        Self::allocate(stream, spec, rank)
    }

    fn allocate(stream: &Stream, spec: &ExchangeSpec, rank: usize) -> Result<Self> {
        let backend = stream.backend();
        let geometry = Geometry::of(spec)?.in_cached_memory(backend.ops.caches_peer_memory());
        let geometry = geometry.on_host(backend.info().is_host);
        at_most("the rank", rank, spec.ranks - 1)?;
        if spec.low_latency {
            backend.ops.prepare(KernelSet::LowLatency)?;
        } else {
            let Geometry { slots, counted, .. } = geometry;
            let scratch = backend.ops.sort_scratch_bytes(spec.max_tokens * slots, counted);
            at_most("the backend's scratch for a sort", scratch, SORT_BYTES_PER_BUCKET * counted)?;
            backend.ops.prepare(KernelSet::Tokens { logits: None, experts: counted })?;
            backend.ops.prepare(KernelSet::Exchange)?;
        }

        let bytes = Memory::bytes(&geometry);
        let own = Arena::new(backend, bytes.arena, spec.transport == Transport::Processes)?;
        let (workspace, rows) =
            (Buffer::new(stream, bytes.workspace)?, Buffer::new(stream, bytes.rows)?);
        let report = Report::new(stream, bytes.report)?;
        let bases = Allocations {
            arena: own.address,
            workspace: workspace.address,
            rows: rows.address,
            report: report.address(),
        };
        let mut exchange = Exchange {
            geometry,
            memory: Memory::at(bases, &geometry, rank),
            report,
            planned: Event::new(backend)?,
            barrier: SharedCardBarrier::new(own.clone(), spec.ranks),
            collective: None,
            process: Process::current(),
            lost: None,
            progress: None,
            is_mid_step: false,
            is_capturing: false,
            holdings: Holdings { imported: Vec::new(), arenas: vec![own.clone()] },
            workspace,
            rows,
        };
        exchange.initialize()?;
        let address =
            Agreement::new(&geometry, backend.info().backend).address(rank, &own.location);
        Ok(Self { exchange, own, address })
    }

    /// What the other ranks need of this one: [`ADDRESS_BYTES`](crate::ADDRESS_BYTES) opaque bytes.
    pub fn address(&self) -> &[u8] {
        &self.address
    }

    /// Joins the ranks whose `addresses` these are, in rank order and with our own among them. It
    /// waits for none of them. If one has another configuration, the error names the field.
    pub fn connect(self, addresses: &[impl AsRef<[u8]>]) -> Result<Exchange> {
        let Self { mut exchange, own, address } = self;
        exchange.process = Process::current();
        let (geometry, rank, backend) = (exchange.geometry, exchange.rank(), &own.backend);
        let agreement = Agreement::new(&geometry, backend.info().backend);
        let group = addresses
            .iter()
            .enumerate()
            .map(|(peer, theirs)| agreement.read(peer, theirs.as_ref()));
        let group = group.collect::<Result<Vec<_>>>()?;
        if group.len() != geometry.spec.ranks {
            let reason =
                format!("are {}, but there are {} ranks", group.len(), geometry.spec.ranks);
            return Err(Error::invalid("addresses", reason));
        } else if addresses[rank].as_ref() != address {
            return Err(Error::invalid("addresses", format!("lack our own at index {rank}")));
        }

        let (bytes, mut peers) = (Memory::bytes(&geometry).arena, Vec::new());
        let mut presences = vec![Presence::default(); group.len()];
        let (members, here) = (fingerprint(&group), this_process());
        for (peer, location) in group.iter().enumerate() {
            let base = if location.process == here {
                let arena = Arena::join(members, peer, location.key, bytes)?;
                backend.runtime().enable_peer(arena.backend.info())?;
                exchange.barrier.consider(peer, &arena);
                exchange.holdings.arenas.push(arena.clone());
                arena.address
            } else if geometry.spec.transport == Transport::Processes {
                let imported = Imported::open(backend, location, bytes)?;
                let address = imported.address();
                let process = ArenaParts::at(address, &geometry).process;
                presences[peer] = Presence::new(process, &location.handle)?;
                exchange.holdings.imported.push(imported);
                address
            } else {
                let reason = format!("is Threads, but rank {peer} is in another process");
                return Err(Error::invalid("transport", reason));
            };
            let parts = ArenaParts::at(base, &geometry);
            let flag = parts.flags.offset(8 * rank).0;
            peers.push(Peer { flag, counts: parts.counts.0, ..parts.inbox.as_peer() });
        }
        exchange.upload(exchange.memory.setup.peers, &peers)?;
        exchange.upload(exchange.memory.setup.presences, &presences)?;
        if backend.info().is_host {
            // SAFETY: the word is in our arena, aligned, and only accessed atomically.
            let process = unsafe {
                AtomicU64::from_ptr(ArenaParts::at(own.address, &geometry).process.pointer())
            };
            process.store(std::process::id().into(), Ordering::Relaxed);
        }
        Ok(exchange)
    }
}

impl Exchange {
    /// Sets up one rank of an exchange whose transport is a collective. All ranks of `communicator`
    /// call this together. If one has another configuration, the error names the field.
    pub fn over(stream: &Stream, spec: &ExchangeSpec, communicator: &Communicator) -> Result<Self> {
        communicator.process.check("communicator")?;
        if Geometry::of(spec)?.delivery == Delivery::Direct {
            let reason = "is peer memory, so the exchange is made by an Endpoint";
            return Err(Error::invalid("transport", reason));
        } else if spec.ranks != communicator.ranks() {
            let reason = format!("has {} ranks, not {}", communicator.ranks(), spec.ranks);
            return Err(Error::invalid("communicator", reason));
        }
        let Endpoint { mut exchange, address, .. } =
            Endpoint::allocate(stream, spec, communicator.rank())?;
        let collective = CollectiveTransport::new(communicator, &exchange.memory);
        exchange.upload(exchange.memory.setup.peers, collective.peers())?;
        exchange.collective = Some(collective);
        let agreement = Agreement::new(&exchange.geometry, stream.backend().info().backend);
        let addresses = communicator.all_gather(stream, &address, spec.deadline)?;
        for (peer, theirs) in addresses.chunks(address.len()).enumerate() {
            agreement.read(peer, theirs)?;
        }
        Ok(exchange)
    }

    /// Zeroes the flags and the state, and waits, so that a peer that has our address may signal.
    fn initialize(&mut self) -> Result<()> {
        let Memory { setup, zeroed_bytes, staging, .. } = self.memory;
        self.workspace.fill_start(0, zeroed_bytes)?;
        if let Some(staging) = staging {
            self.upload(staging.positions, &Vec::from_iter(0..setup.limits.max_tokens as u32))?;
        }
        self.upload(setup.signals.flags, &vec![0_u64; setup.ranks])
    }

    fn upload<T: bytemuck::Pod>(&self, to: Address, values: &[T]) -> Result<()> {
        let stream = self.workspace.stream();
        // SAFETY: each caller names a part of our own memory that is this long.
        unsafe { stream.runtime().upload(stream.raw, to, bytemuck::cast_slice(values)) }
    }
}
