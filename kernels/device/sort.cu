// Counting and a stable sort by expert. Each block takes a run of assignments and each of its
// sorting waves a run of that, so a row's place follows from counts and never from a race.

namespace mo {

MO_INLINE u32 bucket_of(const SortArgs& a, const Target& target) {
    return a.keeps_remote ? target.global : target.local;
}

MO_INLINE u32 run_begin(const SortArgs& a, u32 block) {
    const u64 begin = u64(block) * a.block_run;
    return begin < a.count ? u32(begin) : a.count;
}

MO_INLINE void count_run(const SortArgs& a, u32 begin, u32 end, u32 step, u32* counts) {
    for (u32 index = begin; index < end; index += step) {
        const u32 bucket = bucket_of(a, target_of(a.assignments, index, nullptr));
        if (bucket != NONE) atomic_add_shared(counts + bucket, 1);
    }
}

// The first of two launches, when one block is too few.
MO_INLINE void count(const SortArgs& a) {
    u32* counts = shared_memory();
    for (u32 i = thread_index(); i < a.buckets; i += block_threads()) counts[i] = 0;
    sync_block();
    const u32 begin = run_begin(a, block_index()) + thread_index();
    count_run(a, begin, run_begin(a, block_index() + 1), block_threads(), counts);
    sync_block();
    for (u32 i = thread_index(); i < a.buckets; i += block_threads()) {
        a.block_counts[block_index() * a.buckets + i] = counts[i];
    }
}

// Turns the waves' counts into their first numbers within each bucket, and sizes the buckets.
MO_INLINE void size_buckets(const SortArgs& a, u32* cursors, u32* sizes, u32* starts) {
    for (u32 bucket = thread_index(); bucket < a.buckets; bucket += block_threads()) {
        u32 before = 0, after = 0;
        if (grid_blocks() > 1) {
            for (u32 block = 0; block < grid_blocks(); ++block) {
                const u32 counted = a.block_counts[block * a.buckets + bucket];
                before += block < block_index() ? counted : 0;
                after += block > block_index() ? counted : 0;
            }
        }
        for (u32 wave = 0; wave < a.sorting_waves; ++wave) {
            const u32 counted = cursors[wave * a.buckets + bucket];
            cursors[wave * a.buckets + bucket] = before;
            before += counted;
        }
        starts[bucket] = room_for(a.index, before + after);
        sizes[bucket] = lesser(before + after, starts[bucket]);
    }
}

MO_INLINE void place_run(const SortArgs& a, u32 begin, u32 end, u32* cursors, const u32* sizes,
                         const u32* starts) {
    for (u32 base = begin; base < end; base += LANES) {
        const u32 index = base + wave_lane();
        Target target = {NONE, NONE, false};
        if (index < end) target = target_of(a.assignments, index, a.status);
        const u32 bucket = bucket_of(a, target);
        const u32 number = take_number(bucket != NONE, bucket, a.buckets, cursors);
        if (index >= end) continue;

        u32 row = NONE;
        if (bucket != NONE && number < sizes[bucket]) {
            row = starts[bucket] + number;
            const u32 slots = a.assignments.slots;
            const u32 entry = a.packed_indices ? index % slots << 24 | index / slots : index;
            write_row(a.index, row, entry, target.local, a.index.row_weights ? a.weights[index] : 0);
        } else if (bucket != NONE) {
            report(a.status, MASKED_OVERFLOW);
        }
        if (a.positions) a.positions[index] = row;
    }
}

MO_INLINE void sort(const SortArgs& a) {
    u32* spare = shared_memory();
    u32* starts = spare + SCAN_SPARE;
    u32* sizes = starts + a.buckets + 1;
    u32* cursors = sizes + a.buckets;
    for (u32 i = thread_index(); i < a.sorting_waves * a.buckets; i += block_threads()) cursors[i] = 0;
    sync_block();

    const u32 block_begin = run_begin(a, block_index());
    const u32 length = run_begin(a, block_index() + 1) - block_begin;
    const bool sorts = wave_in_block() < a.sorting_waves;
    const u32 wave = sorts ? wave_in_block() : 0;
    const u32 wave_run = divide_up(length, a.sorting_waves * LANES) * LANES;
    const u32 begin = block_begin + lesser(wave * wave_run, length);
    const u32 end = sorts ? block_begin + lesser((wave + 1) * wave_run, length) : begin;
    count_run(a, begin + wave_lane(), end, LANES, cursors + wave * a.buckets);
    sync_block();

    size_buckets(a, cursors, sizes, starts);
    block_scan(starts, a.buckets, spare);
    place_run(a, begin, end, cursors + wave * a.buckets, sizes, starts);

    finish_index(a.index, a.buckets, sizes, starts, a.index.rows, [&](u32 bucket) {
        if (!a.keeps_remote || !a.assignments.map.address) return bucket;
        return in_range(load_integer(a.assignments.map, bucket), a.assignments.local_experts, nullptr, 0);
    });
    if (a.total && thread_in_grid() == 0) {
        a.total[0] = starts[a.buckets];
        if (a.total_has_tokens) a.total[1] = a.count / a.assignments.slots;
    }
}

}  // namespace mo
