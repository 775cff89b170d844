// Meeting the other ranks, and planning rounds from their counts. It is the only kernel that waits,
// and it is one block, so nothing needs blocks to be resident together.

#pragma once

#include "arch/target.h"
#include "common/access.h"
#include "common/index.h"
#include "common/record.h"
#include "common/replicas.h"
#include "common/threads.h"
#include "exchange/peers.h"
#include "exchange/shares.h"
#include "generated.h"

namespace mo {

// A failure is `culprit * 4 + phase + 1` here, and 0 is none.
MO_INLINE u32 blame(u32 culprit, u32 phase) { return culprit * 4 + phase + 1; }
MO_INLINE u64 flag_of(u32 failure) { return FAILED | (failure - 1); }

MO_INLINE void signal(const Wiring& w, u64 value) {
    for (u32 peer = thread_index(); peer < w.ranks; peer += block_threads()) {
        store_release(reinterpret_cast<u64*>(global_bytes(w.peers[peer].flag)), value);
    }
}

// Where a rank's counts for this step start in a table.
MO_INLINE u32 counts_of(const Wiring& w, const ExchangeState& state, u32 rank) {
    return (state.steps % 2 * w.ranks + rank) * w.count_words;
}

MO_INLINE void post_counts(const Wiring& w, const ExchangeState& state) {
    for (u32 word = thread_index(); word < w.count_words; word += block_threads()) {
        const u32 counted = w.sent_counts[word], index = counts_of(w, state, w.rank) + word;
        for (u32 peer = 0; peer < w.ranks; ++peer) store(global_bytes(w.peers[peer].counts), index, counted);
    }
    fence_system();
    sync_block();  // the counts are out before any flag
}

// One team polls until every flag has reached the epoch, and returns the failure if there is one.
MO_INLINE u32 poll(const HandshakeArgs& a, u64 epoch, u64* waited) {
    const Wiring& w = a.wiring;
    const u64 start = clock_ticks();
    for (u64 before = start;; pause()) {
        // Only a look after the deadline convicts: it may be this rank that was stopped.
        const u64 now = clock_ticks();
        const bool is_expired = team_ballot(i64(now - start) > i64(a.deadline)) != 0;
        u32 told = 0, late = 0;
        for (u32 peer = team_lane(); peer < w.ranks; peer += TEAM) {
            const u64 flag = load_acquire(w.flags + peer);
            if (flag >= FAILED) told = greater(told, u32(flag) + 1);
            if (flag >= epoch) continue;
            late = greater(late, w.ranks - peer);
            if (i64(now - before) > 0) waited[peer] += now - before;
        }
        before = now;
        told = team_max(told);
        late = team_max(late);
        if (told || !late) return told;
        if (is_expired) return blame(w.ranks - late, a.phase);
    }
}

MO_INLINE u32 wait_for_peers(const HandshakeArgs& a, u64 epoch, u32* verdict, u64* waited) {
    const Wiring& w = a.wiring;
    if (thread_index() < TEAM) {
        for (u32 peer = team_lane(); peer < w.ranks; peer += TEAM) waited[peer] = 0;
        const u32 failure = poll(a, epoch, waited);
        if (team_lane() == 0) *verdict = failure;
        for (u32 peer = team_lane(); peer < w.ranks; peer += TEAM) {
            if (waited[peer]) store_visible(w.report + REPORT_WAITS + peer, w.waits[peer] += waited[peer]);
        }
    }
    sync_block();  // what the team acquired, the block may read
    return *verdict;
}

// The failure of the first rank whose placement is not rank 0's, if there is one.
MO_INLINE u32 compare_placements(const Wiring& w, const ExchangeState& state, u32* first) {
    if (thread_index() == 0) *first = 0;
    sync_block();
    const u32* expected = w.all_counts + counts_of(w, state, 0) + w.counted + STAMP_FINGERPRINT;
    for (u32 rank = thread_index(); rank < w.ranks; rank += block_threads()) {
        const u32* found = expected + rank * w.count_words;
        if (found[0] != expected[0] || found[1] != expected[1]) atomic_max_shared(first, w.ranks - rank);
    }
    sync_block();
    const u32 failure = *first ? blame(w.ranks - *first, MISPLACED) : 0;
    sync_block();
    return failure;
}

// Finds each bucket's total, and the numbers that our rows have in it.
MO_INLINE void number_rows(const HandshakeArgs& a, const ExchangeState& state, u32* totals) {
    const Wiring& w = a.wiring;
    const u32* table = w.all_counts + counts_of(w, state, 0);
    for (u32 key = thread_index(); key < w.counted; key += block_threads()) {
        u32 before = 0, total = 0;
        for (u32 source = 0; source < w.ranks; ++source) {
            const u32 counted = table[source * w.count_words + key];
            before += source < w.rank ? counted : 0;
            total += counted;
        }
        const Replicas replicas = w.shares_rows ? replicas_of(a.replicas, key) : Replicas{nullptr, 1};
        u32 position = w.sent_offsets[key];
        if (replicas.count == 1) {
            const u32 bucket = w.shares_rows ? replicas.slots[0] : key;
            w.plans[bucket].total = totals[bucket] = total;
            w.plans[bucket].number_shift = before - position;
            if (w.shares_rows) w.slot_counts[bucket] = w.sent_counts[key];
            continue;
        }
        share_rows(afresh(a), replicas, table + key, total, table[w.counted + STAMP_TURN] + key);
        MO_NO_UNROLL for (u32 index = 0; index < replicas.count; ++index) {
            const u32 slot = replicas.slots[index];
            totals[slot] = w.plans[slot].total;
            w.plans[slot].number_shift -= position;
            position += w.slot_counts[slot];
        }
    }
}

// A packed outbox has a run for each peer, which starts where our rows for its first slot do.
MO_INLINE void sum_slot_counts(const Wiring& w, u32* sums, u32* spare) {
    sync_block();
    for (u32 slot = thread_index(); slot < w.buckets; slot += block_threads()) sums[slot] = w.slot_counts[slot];
    block_scan(sums, w.buckets, spare);
    for (u32 slot = thread_index(); slot <= w.buckets; slot += block_threads()) w.bucket_offsets[slot] = sums[slot];
}

// Adds our rows to the recorder, unless the step is refused.
MO_INLINE void record_step(const HandshakeArgs& a, bool is_refused) {
    const Wiring& w = a.wiring;
    if (thread_index() == 0 && !is_refused) begin_entry(a.record, a.tokens);
    sync_block();
    const Entry entry = entry_of(a.record);
    const auto take = [&](u32 slot) {
        const u32 rows = w.slot_counts[slot];
        if (w.by_token) w.slot_counts[slot] = 0;
        return rows;
    };
    for (u32 expert = thread_index(); expert < a.record.experts; expert += block_threads()) {
        const Replicas replicas = a.replicas.words ? replicas_of(a.replicas, expert) : Replicas{nullptr, 0};
        u32 sum = a.replicas.words ? 0 : take(expert);
        MO_NO_UNROLL for (u32 index = 0; index < replicas.count; ++index) {
            const u32 rows = take(replicas.slots[index]);
            if (!is_refused) add_rows(entry, a.record.experts + replicas.slots[index], rows);
            sum += rows;
        }
        if (!is_refused) add_rows(entry, expert, sum);
    }
}

// Numbers each bucket's rows by source, and finds how many rounds the busiest rank needs.
MO_INLINE void plan_step(const HandshakeArgs& a, ExchangeState& state, u32* peak, u32* totals, u32* spare) {
    const Wiring& w = a.wiring;
    if (thread_index() == 0) *peak = 0;
    number_rows(afresh(a), state, totals);
    if (w.shares_rows && !has_flags(w)) sum_slot_counts(w, totals + w.buckets + 1, spare);
    block_scan(totals, w.buckets, spare);
    for (u32 bucket = thread_index(); bucket < w.buckets; bucket += block_threads()) {
        const u32 base = a.index.is_masked ? bucket : first_of(w.owners, owner_of(w.owners, bucket));
        w.plans[bucket].start = totals[bucket] - totals[base];
        atomic_max_shared(peak, totals[bucket + 1] - totals[base]);
    }
    sync_block();

    const u32 rounds = greater(divide_up(*peak, w.round_rows), 1);
    const bool overflows = rounds > w.max_rounds;
    state.rounds = overflows ? 0 : rounds;
    state.overflows += overflows;
    if (thread_index() == 0) {
        *w.poison = overflows;
        if (overflows) store_visible(w.report + REPORT_OVERFLOW, u64(state.overflows) << 32 | *peak);
        if (*peak > state.high_water) store_visible(w.report + REPORT_HIGH_WATER, *peak);
        store_visible(w.report + REPORT_ROUNDS, state.rounds);
    }
    state.high_water = greater(state.high_water, *peak);
}

// How many of a bucket's rows travel before a round.
MO_INLINE u32 numbers_before(const Wiring& w, const BucketPlan& plan, u32 round) {
    const u64 limit = u64(round) * w.round_rows;
    return limit <= plan.start ? 0 : limit - plan.start < plan.total ? u32(limit - plan.start) : plan.total;
}

// Gives each bucket's rows of one round their places in its rank's inbox and layout.
MO_INLINE void plan_round(const HandshakeArgs& a, ExchangeState& state, u32 round, u32* records, u32* rows,
                          u32* spare) {
    const Wiring& w = a.wiring;
    for (u32 bucket = thread_index(); bucket < w.buckets; bucket += block_threads()) {
        const BucketPlan plan = w.plans[bucket];
        const u32 size = numbers_before(w, plan, round + 1) - numbers_before(w, plan, round);
        records[bucket] = round < state.rounds ? size : 0;
        rows[bucket] = room_for(a.index, records[bucket]);
    }
    block_scan(records, w.buckets, spare);
    block_scan(rows, w.buckets, spare);

    for (u32 bucket = thread_index(); bucket < w.buckets; bucket += block_threads()) {
        const u32 base = first_of(w.owners, owner_of(w.owners, bucket));
        const u32 first = numbers_before(w, w.plans[bucket], round);
        w.plans[bucket].record_shift = records[bucket] - records[base] - first;
        w.plans[bucket].row_shift = rows[bucket] - rows[base] - first;
    }
    const u32 base = first_of(w.owners, w.rank), own = own_buckets(w);
    for (u32 local = thread_index(); local <= own; local += block_threads()) {
        if (local < own) w.sizes[local] = records[base + local + 1] - records[base + local];
        w.starts[local] = rows[base + local] - rows[base];
    }
    for (u32 peer = thread_index(); !has_flags(w) && peer < w.ranks; peer += block_threads()) {
        const u32 start = w.delivery == PADDED ? peer * w.max_tokens : w.bucket_offsets[first_of(w.owners, peer)];
        w.cursors[peer] = {0, round == 0 ? 0 : w.cursors[peer].returns, start};
    }
    state.live = records[base + own] - records[base];
    state.extent = greater(rows[base + own] - rows[base], a.index.rows - state.clean_rows);
}

MO_INLINE void handshake(const HandshakeArgs& a) {
    const Wiring& w = a.wiring;
    u32* spare = shared_memory();
    u32* verdict = spare + SCAN_SPARE;
    u32* peak = verdict + 1;
    u32* tables = peak + 1;

    // Each thread keeps its own copy, and all of them change it alike.
    ExchangeState state = *w.state;
    sync_block();
    const bool is_counts = a.phase == COUNTS;
    const bool meets = !state.failure && has_flags(w) && (is_counts || a.round < state.rounds);
    u32 failure = a.blames != NONE && !state.failure ? blame(a.blames, a.phase) : 0;
    if (a.signals && meets) {
        if (is_counts) {
            state.steps += 1;
            post_counts(w, state);
        }
        signal(w, ++state.epoch);
    }
    if (a.waits && meets) failure = wait_for_peers(a, state.epoch, verdict, reinterpret_cast<u64*>(tables));
    const bool has_counts = a.waits && is_counts && !state.failure;
    if (has_counts && !failure && a.replicas.words) failure = compare_placements(w, state, peak);
    if (failure) {
        state.failure = failure;
        state.rounds = 0;
        if (has_flags(w)) signal(w, flag_of(failure));
        if (thread_index() == 0) {
            *w.poison = 1;
            store_visible(w.report + REPORT_FAILURE, flag_of(failure));
        }
    }
    if (has_counts && !failure) {
        plan_step(afresh(a), state, peak, tables, spare);
        if (is_recording(a.record)) record_step(afresh(a), state.rounds == 0);
    }
    if (a.plans != NONE || state.failure) {
        plan_round(afresh(a), state, a.plans != NONE ? a.plans : a.round, tables, tables + w.buckets + 1, spare);
    }
    if (thread_index() == 0) *w.state = state;
}

}  // namespace mo
