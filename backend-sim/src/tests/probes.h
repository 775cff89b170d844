// Small kernels, many of them deliberately faulty, that test the simulator itself.

namespace mo {

struct Probe {
    u32* data;
    u64* flag;
    u64 n;
};

#define PROBE(name) MO_KERNEL(1024) void name([[maybe_unused]] const Probe p)

inline u32 global_index() { return block_index() * block_threads() + thread_index(); }

PROBE(collectives) {
    const u32 t = thread_index();
    u32* out = p.data + global_index() * 6;
    out[0] = team_shuffle(global_index(), (t * 7 + 3) % 32);
    out[1] = team_swap<5>(t);
    out[2] = team_ballot(t % 3 == 0);
    const u64 votes = wave_ballot(t % 5 == 0);
    out[3] = u32(votes);
    out[4] = u32(votes >> 32);
#if defined(MO_HAS_TEAM_MAX)
    out[5] = team_max(t * 37 % 101);
#else
    out[5] = grid_blocks();
#endif
}

// Each team shuffles a different number of times, in one of two places.
PROBE(teams_part) {
    const u32 team = thread_index() / 32;
    u32 x = 1;
    for (u32 i = 0; i <= team; ++i) {
        if (team % 2) x += team_swap<1>(x);
        if (team % 2 == 0) x += team_swap<2>(x);
    }
    sync_wave();
    p.data[thread_index()] = x;
}

// Reads the value of thread `index ^ n`, after SYNC.
#define NEIGHBOUR(name, SYNC)                                           \
    PROBE(name) {                                                       \
        shared_memory()[thread_index()] = global_index();               \
        SYNC;                                                           \
        p.data[global_index()] = shared_memory()[thread_index() ^ p.n]; \
    }
NEIGHBOUR(after_sync_block, sync_block())
NEIGHBOUR(after_sync_wave, sync_wave())
NEIGHBOUR(after_shuffle, team_swap<1>(0))

PROBE(ticket) { p.data[1 + global_index()] = __atomic_fetch_add(p.data, 1, __ATOMIC_RELAXED); }

PROBE(atomics) {
    u32* shared = shared_memory();
    if (thread_index() < 2) shared[thread_index()] = 0;
    sync_block();
    atomic_add_shared(shared, thread_index());
    atomic_max_shared(shared + 1, thread_index() ^ 9);
    atomic_or_global(p.data, 1u << block_index());
    sync_block();
    if (global_index() < 2) p.data[1 + global_index()] = shared[global_index()];
}

PROBE(read_then_dirty_shared) {
    p.data[global_index()] = shared_memory()[thread_index()];
    shared_memory()[thread_index()] = 0;
}

PROBE(arithmetic) {
    for (u64 i = global_index(); i < p.n; i += grid_blocks() * block_threads()) {
        u32* x = p.data + 3 * i;
        const float a = as_f32(x[0]), b = as_f32(x[1]), c = as_f32(x[2]);
        x[0] = as_u32(fused(a, b, c));
        x[1] = as_u32(f16_to_f32(u16(i)));
        x[2] = f32_to_f16(c);
    }
}

PROBE(early_exit) {
    if (block_index() == 2 && thread_index() >= p.n) return;
    sync_block();
}

PROBE(two_barriers) {
    if (thread_index() < p.n) sync_block();
    if (thread_index() >= p.n) sync_block();
}

PROBE(partial_shuffle) {
    if (thread_index() != p.n) team_swap<1>(0);
    sync_block();
}

PROBE(first_team_syncs_wave) {
    if (thread_index() < 32) sync_wave();
}

PROBE(shuffle_from) { team_shuffle(0, thread_index() == 40 ? u32(p.n) : 0); }

PROBE(write_shared_byte) {
    if (thread_index() == 0) reinterpret_cast<char*>(shared_memory())[p.n] = 0;
}

// Thread 0 waits for the flag for up to n ticks, and reports data[1], or 0 after the deadline.
PROBE(wait_until) {
    if (thread_index() == 0) {
        const u64 start = clock_ticks();
        while (!load_acquire(p.flag) && clock_ticks() - start < p.n) pause();
        p.data[0] = load_acquire(p.flag) ? p.data[1] : 0;
    }
    sync_block();
}

PROBE(wait_forever) {
    while (thread_index() == 5 && !load_acquire(p.flag)) pause();
    sync_block();
}

// Every thread but n spins, and never pauses.
PROBE(wait_for_sibling) {
    if (thread_index() == p.n) store_release(p.flag, 1);
    while (!load_acquire(p.flag)) continue;
    p.data[thread_index()] = 1;
}

#define SIGNAL(name, STORE)                     \
    PROBE(name) {                               \
        if (thread_index() == 9) p.data[1] = 7; \
        sync_block();                           \
        if (thread_index() == 0) STORE;         \
    }
SIGNAL(signal, store_release(p.flag, 1))
SIGNAL(relaxed_signal, __atomic_store_n(p.flag, 1, __ATOMIC_RELAXED))

PROBE(write_word_at_byte) {
    if (global_index() == 0) *reinterpret_cast<u32*>(reinterpret_cast<char*>(p.data) + p.n) = 0;
}

PROBE(blocks_collide) {
    sync_block();
    if (thread_index() == block_index()) p.data[0] = 1;
    sync_block();
}

PROBE(copies_collide) {
    struct Wide {
        u32 words[16];
    };
    Wide* rows = reinterpret_cast<Wide*>(p.data);
    if (thread_index() < 2) rows[0] = rows[1 + thread_index()];
}

}  // namespace mo

#define FIND(probe) \
    if (__builtin_strcmp(name, #probe) == 0) return mo::sim::entry<mo::Probe, mo::probe>

extern "C" void (*MO_SIM_JOIN(moeity_sim_probe, MO_SIM_CORES)(const char* name))(mo::sim::Thread*) {
    FIND(collectives);
    FIND(teams_part);
    FIND(after_sync_block);
    FIND(after_sync_wave);
    FIND(after_shuffle);
    FIND(ticket);
    FIND(atomics);
    FIND(read_then_dirty_shared);
    FIND(arithmetic);
    FIND(early_exit);
    FIND(two_barriers);
    FIND(partial_shuffle);
    FIND(first_team_syncs_wave);
    FIND(shuffle_from);
    FIND(write_shared_byte);
    FIND(wait_until);
    FIND(wait_forever);
    FIND(wait_for_sibling);
    FIND(signal);
    FIND(relaxed_signal);
    FIND(write_word_at_byte);
    FIND(blocks_collide);
    FIND(copies_collide);
    return nullptr;
}
