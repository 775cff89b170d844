use crate::Entry;

const KIB: u32 = 1024;

/// The resources of one processor: NVIDIA's multiprocessor, CDNA's compute unit, or RDNA's
/// workgroup processor.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Threads in a wave.
    pub lanes: u32,
    /// The most shared memory of a block.
    pub block_shared_bytes: u32,
    /// The same, unless the host has asked for more.
    pub default_shared_bytes: u32,
    /// The most waves that are resident together.
    pub waves: u32,
    blocks: u32,
    shared_bytes: u32,
    reserved_shared_bytes: u32,
    /// Registers of each lane of each of the four SIMD units.
    registers: u32,
    register_granule: u32,
}

impl Limits {
    /// The limits of a target such as `sm_90` or `gfx942`, if they are known here.
    pub fn of(target: &str) -> Option<Self> {
        let nvidia = |waves, blocks, shared_kib: u32| Self {
            lanes: 32,
            block_shared_bytes: (shared_kib - 1) * KIB,
            default_shared_bytes: 48 * KIB,
            waves,
            blocks,
            shared_bytes: shared_kib * KIB,
            reserved_shared_bytes: KIB,
            registers: 512,
            register_granule: 8,
        };
        let cdna = |shared_kib| Self {
            lanes: 64,
            block_shared_bytes: shared_kib * KIB,
            default_shared_bytes: shared_kib * KIB,
            waves: 32,
            blocks: 16,
            shared_bytes: shared_kib * KIB,
            reserved_shared_bytes: 0,
            registers: 512,
            register_granule: 8,
        };
        let rdna = Self {
            lanes: 32,
            waves: 64,
            blocks: 32,
            shared_bytes: 128 * KIB,
            registers: 1536,
            register_granule: 24,
            ..cdna(64)
        };
        Some(match target.split(':').next()? {
            "sm_80" => nvidia(64, 32, 164),
            "sm_86" => nvidia(48, 16, 100),
            "sm_89" | "sm_120" => nvidia(48, 24, 100),
            "sm_90" | "sm_100" => nvidia(64, 32, 228),
            "gfx90a" | "gfx942" => cdna(64),
            "gfx950" => cdna(160),
            "gfx1100" | "gfx1151" | "gfx1201" => rdna,
            _ => return None,
        })
    }

    /// The waves that are resident when the kernel runs with these threads and this dynamic shared
    /// memory in a block. Zero means that it cannot be launched so.
    pub fn resident_waves(&self, entry: &Entry, threads: u32, dynamic_bytes: u32) -> u32 {
        let block_waves = threads.div_ceil(self.lanes);
        let registers = entry.registers.max(1).next_multiple_of(self.register_granule);
        let by_registers = self.waves.min(self.registers / registers * 4) / block_waves;
        let shared = entry.shared_bytes + dynamic_bytes + self.reserved_shared_bytes;
        by_registers.min(self.shared_bytes / shared.max(1)).min(self.blocks) * block_waves
    }
}
