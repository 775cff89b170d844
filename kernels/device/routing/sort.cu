// Counting and a stable sort by expert. Each block takes a run of assignments and each of its
// sorting waves a run of that, so a row's place follows from counts and never from a race.
//
// Blocks after the `sorting_blocks` place nothing. They learn the counts, and help with the padding.

#pragma once

#include "arch/target.h"
#include "common/access.h"
#include "common/assignments.h"
#include "common/index.h"
#include "common/record.h"
#include "common/replicas.h"
#include "common/threads.h"
#include "generated.h"

namespace mo {

MO_INLINE u32 key_of(const SortArgs& a, const Target& target) {
    return a.keeps_remote ? target.global : target.local;
}

MO_INLINE u32 run_begin(const SortArgs& a, u32 block) {
    const u64 begin = u64(block) * a.block_run;
    return begin < a.count ? u32(begin) : a.count;
}

MO_INLINE void count_run(const SortArgs& a, u32 begin, u32 end, u32 step, u32* counts) {
    for (u32 index = begin; index < end; index += step) {
        const u32 key = key_of(a, target_of(a.assignments, index, nullptr));
        if (key != NONE) atomic_add_shared(counts + key, 1);
    }
}

// Advances the layer's turn and the recorder, in the call's first launch. Its last thread does, which
// has no ids to count unless the batch is large.
MO_INLINE void begin_call(const SortArgs& a) {
    if (thread_in_grid() != block_threads() - 1) return;
    if (a.stamp) {
        MO_UNROLL for (u32 word = 0; word < STAMP_OWN_TURN; ++word) a.stamp[word] = a.replicas.words[word];
    }
    if (a.replicas.words) a.replicas.words[STAMP_TURN] += 1;
    if (a.record.state) begin_entry(a.record, a.count / a.assignments.slots);
}

MO_INLINE u32 turn_of(const SortArgs& a) { return a.replicas.words[STAMP_TURN] - 1; }

// The first of two launches, when one block is too few.
MO_INLINE void count(const SortArgs& a) {
    u32* counts = shared_memory();
    for (u32 i = thread_index(); i < a.keys; i += block_threads()) counts[i] = 0;
    sync_block();
    begin_call(a);
    const u32 begin = run_begin(a, block_index()) + thread_index();
    count_run(a, begin, run_begin(a, block_index() + 1), block_threads(), counts);
    sync_block();
    for (u32 i = thread_index(); i < a.keys; i += block_threads()) {
        a.block_counts[block_index() * a.keys + i] = counts[i];
    }
}

// The counts of one key in the blocks before this one, and in those after it.
struct Others {
    u32 before, after;
};

// `readers` neighbouring threads share a key's blocks, and each has several loads in flight.
MO_INLINE Others counts_of_others(const SortArgs& a, u32 key) {
    constexpr u32 DEPTH = 8;
    Others others = {};
    const u32 reader = thread_index() & (a.readers - 1);
    MO_NO_UNROLL for (u32 first = reader; first < a.sorting_blocks; first += DEPTH * a.readers) {
        u32 counted[DEPTH];
        MO_UNROLL for (u32 j = 0; j < DEPTH; ++j) {
            counted[j] = a.block_counts[lesser(first + j * a.readers, a.sorting_blocks - 1) * a.keys + key];
        }
        MO_UNROLL for (u32 j = 0; j < DEPTH; ++j) {
            const u32 block = first + j * a.readers, rows = block < a.sorting_blocks ? counted[j] : 0;
            others.before += block < block_index() ? rows : 0;
            others.after += block > block_index() ? rows : 0;
        }
    }
    MO_NO_UNROLL for (u32 step = 1; step < a.readers; step *= 2) {
        others.before += team_shuffle(others.before, team_lane() ^ step);
        others.after += team_shuffle(others.after, team_lane() ^ step);
    }
    return others;
}

// Turns the waves' counts into their first numbers for each key, and sizes the buckets.
MO_INLINE void size_buckets(const SortArgs& a, u32* cursors, u32* totals, u32* sizes, u32* starts) {
    const auto size = [&](u32 bucket, u32 rows) {
        starts[bucket] = room_for(a.index, rows);
        sizes[bucket] = lesser(rows, starts[bucket]);
    };
    for (u32 base = 0; base < a.keys * a.readers; base += block_threads()) {
        const u32 reader = base + thread_index(), key = reader >> lowest_bit(a.readers);
        auto [before, after] = a.sorting_blocks > 1 ? counts_of_others(a, lesser(key, a.keys - 1)) : Others{};
        if (key >= a.keys || reader & (a.readers - 1)) continue;
        for (u32 wave = 0; wave < a.sorting_waves; ++wave) {
            const u32 counted = cursors[wave * a.keys + key];
            cursors[wave * a.keys + key] = before;
            before += counted;
        }
        totals[key] = before + after;
        if (!a.chooses) {
            size(key, before + after);
            continue;
        }
        const Replicas replicas = replicas_of(a.replicas, key);
        MO_NO_UNROLL for (u32 index = 0; index < replicas.count; ++index) {
            const u32 bucket = local_slot(a.replicas, replicas.slots[index]);
            if (bucket != NONE) size(bucket, share_of(replicas, index, before + after, turn_of(a)));
        }
    }
}

// An expert's id on this device by the map, or NONE.
MO_INLINE u32 local_expert(const Assignments& a, u32 expert) {
    return a.map.address ? in_range(load_integer(a.map, expert), a.local_experts, nullptr, 0) : expert;
}

// Only the rows of this device count, so that a token which every rank sees counts once.
MO_INLINE void record_counts(const SortArgs& a, const u32* totals) {
    const Entry entry = entry_of(a.record);
    for (u32 expert = thread_index(); expert < a.record.experts; expert += block_threads()) {
        u32 rows = 0;
        if (a.chooses) {
            const Replicas replicas = replicas_of(a.replicas, expert);
            MO_NO_UNROLL for (u32 index = 0; index < replicas.count; ++index) {
                const u32 slot = replicas.slots[index];
                const bool is_here = local_slot(a.replicas, slot) != NONE;
                const u32 share = is_here ? share_of(replicas, index, totals[expert], turn_of(a)) : 0;
                add_rows(entry, a.record.experts + slot, share);
                rows += share;
            }
        } else if (const u32 local = local_expert(a.assignments, expert); local != NONE) {
            rows = totals[a.keeps_remote ? expert : local];
        }
        add_rows(entry, expert, rows);
    }
}

MO_INLINE void place_run(const SortArgs& args, u32 begin, u32 end, u32* cursors, const u32* sizes,
                         const u32* starts) {
    const bool has_ids = records_ids(args.record);
    for (u32 base = begin; base < end; base += LANES) {
        const SortArgs& a = afresh(args);
        const u32 index = base + wave_lane();
        Target target = {NONE, NONE, false};
        if (index < end) target = target_of(a.assignments, index, a.status);
        u32 bucket = key_of(a, target), slot = target.global;
        u32 number = take_number(bucket != NONE, bucket, a.keys, cursors);
        if (index >= end) continue;

        if (a.chooses && bucket != NONE) {
            const Replicas replicas = replicas_of(a.replicas, bucket);
            slot = choose_slot(replicas, number, turn_of(a));
            bucket = target.local = local_slot(a.replicas, slot);
            number /= replicas.count;
        }
        if (has_ids) record_id(a.record, a.assignments, index, slot);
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

// A counter for each sorting wave and key. They come last in shared memory.
MO_INLINE u32* cursors_of(const SortArgs& a) { return shared_memory() + SCAN_SPARE + 2 * a.buckets + 1 + a.keys; }

MO_INLINE void clear_cursors(const SortArgs& a) {
    for (u32 i = thread_index(); i < a.sorting_waves * a.keys; i += block_threads()) cursors_of(a)[i] = 0;
    sync_block();
}

// Counts an id that the block has in a register, after clear_cursors.
MO_INLINE void count_id(const SortArgs& a, u32 id) {
    const u32 key = key_of(a, target_of_id(a.assignments, id, nullptr));
    if (key != NONE) atomic_add_shared(cursors_of(a) + key, 1);
}

// It reads no id or weight before its first barrier, so the block may just have written them. A block
// that only pads may instead have counted them already.
MO_INLINE void sort(const SortArgs& a, bool has_counted = false) {
    u32* spare = shared_memory();
    u32* starts = spare + SCAN_SPARE;
    u32* sizes = starts + a.buckets + 1;
    u32* totals = sizes + a.buckets;
    u32* cursors = cursors_of(a);
    if (!has_counted) clear_cursors(a);
    if (a.sorting_blocks == 1) begin_call(afresh(a));

    // With no counting launch, every block counts the one run.
    const u32 run = a.sorting_blocks == 1 ? 0 : block_index();
    const u32 block_begin = run_begin(a, run);
    const u32 length = has_counted ? 0 : run_begin(a, run + 1) - block_begin;
    const bool sorts = wave_in_block() < a.sorting_waves;
    const u32 wave = sorts ? wave_in_block() : 0;
    const u32 wave_run = divide_up(length, a.sorting_waves * LANES) * LANES;
    const u32 begin = block_begin + lesser(wave * wave_run, length);
    const u32 end = sorts ? block_begin + lesser((wave + 1) * wave_run, length) : begin;
    count_run(a, begin + wave_lane(), end, LANES, cursors + wave * a.keys);
    sync_block();

    size_buckets(afresh(a), cursors, totals, sizes, starts);
    block_scan(starts, a.buckets, spare);
    if (block_index() < a.sorting_blocks) place_run(a, begin, end, cursors + wave * a.keys, sizes, starts);
    if (block_index() == 0 && is_recording(a.record)) record_counts(afresh(a), totals);

    finish_index(afresh(a).index, a.buckets, sizes, starts, a.index.rows, [&](u32 bucket) {
        return a.keeps_remote ? local_expert(a.assignments, bucket) : bucket;
    });
    if (a.total && thread_in_grid() == 0) {
        a.total[0] = starts[a.buckets];
        if (a.total_has_tokens) a.total[1] = a.count / a.assignments.slots;
    }
}

}  // namespace mo
