// Meeting the other ranks, and planning rounds from their counts. It is one block's work: that of a kernel of its own,
// or of the first block of a kernel that goes on to move rows.

#pragma once

#include "arch/target.h"
#include "common/access.h"
#include "common/index.h"
#include "common/record.h"
#include "common/replicas.h"
#include "common/threads.h"
#include "exchange/gate.h"
#include "exchange/peers.h"
#include "exchange/shares.h"
#include "generated.h"

namespace mo {

// A failure is `culprit * 4 + phase + 1` here, and 0 is none.
MO_INLINE u32 blame(u32 culprit, u32 phase) { return culprit * 4 + phase + 1; }
MO_INLINE u64 flag_of(u32 failure) { return FAILED | (failure - 1); }

// Sends the counts of the step that `steps` numbers. A barrier and a release then publish them.
MO_INLINE void post_counts(const RankSetup& s, u32 steps) {
    for (u32 word = thread_index(); word < s.buckets.count_words; word += block_threads()) {
        const u32 counted = s.sent.counts[word], index = counts_of(s, steps, s.rank) + word;
        for (u32 peer = 0; peer < s.ranks; ++peer) store(global_bytes(s.peers[peer].counts), index, counted);
    }
}

// One team polls until every flag has reached the epoch, and returns the failure if there is one.
MO_INLINE u32 poll(const HandshakeArgs& a, u64 epoch, u64* waited) {
    const RankSetup& s = a.setup;
    const u64 start = clock_ticks();
    for (u64 before = start;; pause()) {
        // Only a look after the deadline convicts: it may be this rank that was stopped.
        const u64 now = clock_ticks();
        const bool is_expired = team_ballot(i64(now - start) > i64(a.deadline)) != 0;
        u32 told = 0, late = 0;
        for (u32 peer = team_lane(); peer < s.ranks; peer += TEAM) {
            const u64 flag = load_acquire(s.signals.flags + peer);
            if (flag >= FAILED) told = greater(told, u32(flag) + 1);
            if (flag >= epoch) continue;
            late = greater(late, s.ranks - peer);
            if (i64(now - before) > 0) waited[peer] += now - before;
        }
        before = now;
        told = team_max(told);
        late = team_max(late);
        if (told || !late) return told;
        if (is_expired) return blame(s.ranks - late, a.phase);
    }
}

MO_INLINE u32 wait_for_peers(const HandshakeArgs& a, u64 epoch, u32* verdict, u64* waited) {
    const RankSetup& s = a.setup;
    if (thread_index() < TEAM) {
        for (u32 peer = team_lane(); peer < s.ranks; peer += TEAM) waited[peer] = 0;
        const u32 failure = poll(a, epoch, waited);
        if (team_lane() == 0) *verdict = failure;
        for (u32 peer = team_lane(); peer < s.ranks; peer += TEAM) {
            if (!waited[peer]) continue;
            store_visible(s.signals.report + REPORT_WAITS + peer, s.signals.waits[peer] += waited[peer]);
        }
    }
    sync_block();  // what the team acquired, the block may read
    return *verdict;
}

// The failure of the first rank whose placement is not rank 0's, if there is one.
MO_INLINE u32 compare_placements(const RankSetup& s, const ExchangeState& state, u32* first) {
    if (thread_index() == 0) *first = 0;
    sync_block();
    const u32* expected = s.signals.all_counts + counts_of(s, state.steps, 0) + s.buckets.counted + STAMP_FINGERPRINT;
    for (u32 rank = thread_index(); rank < s.ranks; rank += block_threads()) {
        const u32* found = expected + rank * s.buckets.count_words;
        if (found[0] != expected[0] || found[1] != expected[1]) atomic_max_shared(first, s.ranks - rank);
    }
    sync_block();
    const u32 failure = *first ? blame(s.ranks - *first, MISPLACED) : 0;
    sync_block();
    return failure;
}

// Finds each bucket's total, and the numbers that our rows have in it.
MO_INLINE void number_rows(const HandshakeArgs& a, const ExchangeState& state, u32* totals) {
    const RankSetup& s = a.setup;
    const u32* table = s.signals.all_counts + counts_of(s, state.steps, 0);
    for (u32 key = thread_index(); key < s.buckets.counted; key += block_threads()) {
        const u32 own = own_buckets(s), local = key - first_of(s.buckets.owners, s.rank);
        u32 before = 0, total = 0;
        for (u32 source = 0; source < s.ranks; ++source) {
            if (s.plan.earlier && local < own) s.plan.earlier[source * own + local] = total;
            const u32 counted = table[source * s.buckets.count_words + key];
            before += source < s.rank ? counted : 0;
            total += counted;
        }
        const Replicas replicas = s.buckets.are_slots ? replicas_of(a.replicas, key) : Replicas{nullptr, 1};
        u32 position = s.sent.offsets[key];
        if (replicas.count == 1) {
            const u32 bucket = s.buckets.are_slots ? replicas.slots[0] : key;
            s.plan.buckets[bucket].total = totals[bucket] = total;
            s.plan.buckets[bucket].number_shift = before - position;
            if (s.buckets.are_slots) s.sent.slot_counts[bucket] = s.sent.counts[key];
            continue;
        }
        share_rows(afresh(a), replicas, table + key, total, table[s.buckets.counted + STAMP_TURN] + key);
        MO_NO_UNROLL for (u32 index = 0; index < replicas.count; ++index) {
            const u32 slot = replicas.slots[index];
            totals[slot] = s.plan.buckets[slot].total;
            s.plan.buckets[slot].number_shift -= position;
            position += s.sent.slot_counts[slot];
        }
    }
}

// A packed outbox has a run for each peer, which starts where our rows for its first slot do.
MO_INLINE void sum_slot_counts(const RankSetup& s, u32* sums, u32* spare) {
    sync_block();
    for (u32 slot = thread_index(); slot < s.buckets.count; slot += block_threads()) {
        sums[slot] = s.sent.slot_counts[slot];
    }
    block_scan(sums, s.buckets.count, spare);
    for (u32 slot = thread_index(); slot <= s.buckets.count; slot += block_threads()) {
        s.sent.bucket_offsets[slot] = sums[slot];
    }
}

// Adds our rows to the recorder, unless the step is refused.
MO_INLINE void record_step(const HandshakeArgs& a, bool is_refused) {
    const RankSetup& s = a.setup;
    if (thread_index() == 0 && !is_refused) begin_entry(a.record, a.tokens);
    sync_block();
    const Entry entry = entry_of(a.record);
    const auto take = [&](u32 slot) {
        const u32 rows = s.sent.slot_counts[slot];
        if (s.form.by_token) s.sent.slot_counts[slot] = 0;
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
    const RankSetup& s = a.setup;
    if (thread_index() == 0) *peak = 0;
    number_rows(afresh(a), state, totals);
    if (s.buckets.are_slots && !has_flags(s)) sum_slot_counts(s, totals + s.buckets.count + 1, spare);
    block_scan(totals, s.buckets.count, spare);
    for (u32 bucket = thread_index(); bucket < s.buckets.count; bucket += block_threads()) {
        const u32 base = a.index.is_masked ? bucket : first_of(s.buckets.owners, owner_of(s.buckets.owners, bucket));
        s.plan.buckets[bucket].start = totals[bucket] - totals[base];
        atomic_max_shared(peak, totals[bucket + 1] - totals[base]);
    }
    sync_block();

    const u32 rounds = greater(divide_up(*peak, s.limits.round_rows), 1);
    const bool overflows = rounds > s.limits.max_rounds;
    state.rounds = overflows ? 0 : rounds;
    state.overflows += overflows;
    if (thread_index() == 0) {
        *s.signals.poison = overflows;
        if (overflows) store_visible(s.signals.report + REPORT_OVERFLOW, u64(state.overflows) << 32 | *peak);
        if (*peak > state.high_water) store_visible(s.signals.report + REPORT_HIGH_WATER, *peak);
        store_visible(s.signals.report + REPORT_ROUNDS, state.rounds);
    }
    state.high_water = greater(state.high_water, *peak);
}

// How many of a bucket's rows travel before a round.
MO_INLINE u32 numbers_before(const RankSetup& s, const BucketPlan& plan, u32 round) {
    const u64 limit = u64(round) * s.limits.round_rows;
    return limit <= plan.start ? 0 : limit - plan.start < plan.total ? u32(limit - plan.start) : plan.total;
}

// Gives each bucket's rows of one round their places in its rank's inbox and layout.
MO_INLINE void plan_round(const HandshakeArgs& a, ExchangeState& state, u32 round, u32* records, u32* rows,
                          u32* spare) {
    const RankSetup& s = a.setup;
    for (u32 bucket = thread_index(); bucket < s.buckets.count; bucket += block_threads()) {
        const BucketPlan plan = s.plan.buckets[bucket];
        const u32 size = numbers_before(s, plan, round + 1) - numbers_before(s, plan, round);
        records[bucket] = round < state.rounds ? size : 0;
        rows[bucket] = room_for(a.index, records[bucket]);
    }
    block_scan(records, s.buckets.count, spare);
    block_scan(rows, s.buckets.count, spare);

    for (u32 bucket = thread_index(); bucket < s.buckets.count; bucket += block_threads()) {
        const u32 base = first_of(s.buckets.owners, owner_of(s.buckets.owners, bucket));
        const u32 first = numbers_before(s, s.plan.buckets[bucket], round);
        s.plan.buckets[bucket].record_shift = records[bucket] - records[base] - first;
        s.plan.buckets[bucket].row_shift = rows[bucket] - rows[base] - first;
    }
    const u32 base = first_of(s.buckets.owners, s.rank), own = own_buckets(s);
    for (u32 local = thread_index(); local <= own; local += block_threads()) {
        if (local < own) s.plan.sizes[local] = records[base + local + 1] - records[base + local];
        s.plan.starts[local] = rows[base + local] - rows[base];
    }
    for (u32 peer = thread_index(); !has_flags(s) && peer < s.ranks; peer += block_threads()) {
        const u32 start = s.delivery == PADDED ? peer * s.limits.max_tokens
                                               : s.sent.bucket_offsets[first_of(s.buckets.owners, peer)];
        s.plan.cursors[peer] = {0, round == 0 ? 0 : s.plan.cursors[peer].returns, start};
    }
    state.live = records[base + own] - records[base];
    state.extent = greater(rows[base + own] - rows[base], a.index.rows - state.clean_rows);
}

// The most that a kernel's handshake can be asked to plan. It is compiled with no more.
enum class Plans { NOTHING, A_ROUND, A_STEP };

template <Plans PLANS>
MO_INLINE void meet(const HandshakeArgs& a) {
    const RankSetup& s = a.setup;
    u32* spare = shared_memory();
    u32* verdict = spare + SCAN_SPARE;
    u32* peak = verdict + 1;
    u32* tables = peak + 1;

    // Each thread keeps its own copy, and all of them change it alike.
    ExchangeState state = *s.plan.state;
    sync_block();
    const bool is_counts = PLANS == Plans::A_STEP && a.opens;
    const bool meets = !state.failure && has_flags(s) && (is_counts || a.round < state.rounds);
    u32 failure = a.blames != NONE && !state.failure ? blame(a.blames, a.phase) : 0;
    if (is_counts && a.signals && meets) {
        post_counts(s, ++state.steps);
        await_stores();
        sync_block();  // the counts are out before any flag
        signal(s, ++state.epoch, block_threads());
    }
    if (a.waits && meets) failure = wait_for_peers(a, state.epoch, verdict, reinterpret_cast<u64*>(tables));
    const bool has_counts = a.waits && is_counts && !state.failure;
    if (has_counts && !failure && a.replicas.words) failure = compare_placements(s, state, peak);
    if (failure) {
        state.failure = failure;
        state.rounds = 0;
        if (has_flags(s)) signal(s, flag_of(failure), block_threads());
        if (thread_index() == 0) {
            *s.signals.poison = 1;
            store_visible(s.signals.report + REPORT_FAILURE, flag_of(failure));
        }
    }
    if (has_counts && !failure) {
        plan_step(afresh(a), state, peak, tables, spare);
        if (is_recording(a.record)) record_step(afresh(a), state.rounds == 0);
    }
    if (PLANS != Plans::NOTHING && (a.plans != NONE || state.failure)) {
        plan_round(afresh(a), state, a.plans != NONE ? a.plans : a.round, tables, tables + s.buckets.count + 1, spare);
    }
    if (thread_index() != 0) return;
    if (PLANS != Plans::NOTHING) {
        *s.plan.state = state;
    } else {
        // AMD's compilers would keep the unused fields of a whole copy in scratch memory.
        s.plan.state->failure = state.failure;
        s.plan.state->rounds = state.rounds;
    }
}

MO_INLINE void handshake(const HandshakeArgs& a) { meet<Plans::A_STEP>(a); }

// How a kernel of many blocks begins, if its launch includes the handshake.
template <Plans PLANS>
MO_INLINE void meet_first(const HandshakeArgs& a) {
    if (a.is_due) first_block_leads(a.setup.plan.gate, [&] { meet<PLANS>(afresh(a)); });
}

}  // namespace mo
