// Sending at low latency. Every token has its own record in every inbox, so rows leave at once. Meanwhile the grid's
// last block, which moves none, counts and numbers them.

#pragma once

#include "arch/target.h"
#include "common/access.h"
#include "common/assignments.h"
#include "common/record.h"
#include "common/threads.h"
#include "exchange/gate.h"
#include "exchange/handshake.cu"
#include "exchange/outgoing.h"
#include "exchange/peers.h"
#include "generated.h"
#include "rows/share.h"

namespace mo {

// Takes the layer's turn once for all blocks, since another stream may take the next meanwhile.
MO_INLINE void take_turn(const PostArgs& a) {
    if (thread_index() != 0) return;
    u32* stamp = a.setup.sent.counts + a.setup.buckets.counted;
    MO_UNROLL for (u32 word = 0; word < STAMP_TURN; ++word) stamp[word] = a.replicas.words[word];
    stamp[STAMP_TURN] = atomic_add_global(a.replicas.words + STAMP_TURN, 1);
}

MO_INLINE u32 turn_of(const PostArgs& a) {
    return a.replicas.words ? a.setup.sent.counts[a.setup.buckets.counted + STAMP_TURN] : 0;
}

// The expert slot that takes an assignment, or NONE.
MO_INLINE u32 posted_slot(const PostArgs& a, u32 index, u32* status) {
    const u32 expert = target_of(a.tokens.assignments, index, status).global;
    return expert == NONE ? NONE : slot_by_token(a.setup, a.replicas, index, expert, turn_of(a));
}

MO_INLINE u32 rank_of_slot(const RankSetup& s, u32 slot) { return slot == NONE ? NONE : owner_of(s.experts, slot); }

// The bucket in which an assignment counts, or NONE. By token only a token's first on each rank does.
MO_INLINE u32 bucket_of(const RankSetup& s, u32 index) {
    if (!s.form.by_token) return s.sent.slots[index];
    u32 rank = rank_of_slot(s, s.sent.slots[index]);
    MO_NO_UNROLL for (u32 earlier = index - index % s.slots; earlier < index; ++earlier) {
        if (rank_of_slot(s, s.sent.slots[earlier]) == rank) rank = NONE;
    }
    return rank;
}

MO_INLINE void choose_slots(const PostArgs& a, u32 count) {
    const RankSetup& s = a.setup;
    const bool counts_slots = s.form.by_token && is_recording(a.record);
    MO_NO_UNROLL for (u32 index = thread_index(); index < count; index += block_threads()) {
        const u32 slot = s.sent.slots[index] = posted_slot(a, index, a.status);
        s.sent.returned[index] = slot == NONE || s.form.reduces ? NONE : index;
        if (counts_slots && slot != NONE) atomic_add_global(s.sent.slot_counts + slot, 1);
    }
}

// Turns each wave's counts into those of the waves before it, and writes the words that peers get.
MO_INLINE void sum_counts(const PostArgs& a, u32* counters) {
    const RankSetup& s = a.setup;
    for (u32 bucket = thread_index(); bucket < s.buckets.count; bucket += block_threads()) {
        u32 total = 0;
        MO_NO_UNROLL for (u32 wave = 0; wave < a.counting_waves; ++wave) {
            const u32 counted = counters[wave * s.buckets.count + bucket];
            counters[wave * s.buckets.count + bucket] = total;
            total += counted;
        }
        s.sent.counts[bucket] = total;
    }
    if (thread_index() == 0) s.sent.counts[s.buckets.count_words - 1] = a.tokens.rows.count;
}

MO_INLINE void number_assignments(const PostArgs& a) {
    const RankSetup& s = a.setup;
    const u32 count = a.tokens.rows.count * s.slots;
    u32* counters = shared_memory();
    for (u32 i = thread_index(); i < a.counting_waves * s.buckets.count; i += block_threads()) counters[i] = 0;
    choose_slots(afresh(a), count);
    sync_block();

    // Each counting wave takes a run of assignments, so numbers follow their order.
    const u32 begin = wave_in_block() * a.run, end = lesser(begin + a.run, count);
    u32* own = counters + wave_in_block() * s.buckets.count;
    MO_NO_UNROLL for (u32 base = begin; base < end; base += LANES) {
        const u32 index = base + wave_lane(), bucket = index < end ? bucket_of(afresh(s), index) : NONE;
        const u32 number = take_number(bucket != NONE, bucket, s.buckets.count, own);
        if (index < end) s.sent.positions[index] = bucket == NONE ? NONE : number;
    }
    sync_block();
    sum_counts(afresh(a), counters);
    sync_block();
    post_counts(afresh(s), s.plan.state->steps + 1);

    MO_NO_UNROLL for (u32 index = begin + wave_lane(); index < end; index += LANES) {
        if (s.sent.positions[index] == NONE) continue;
        const u32 slot = s.sent.slots[index], rank = owner_of(s.experts, slot);
        const u32 number = s.sent.positions[index] += own[s.form.by_token ? rank : slot];
        u8* header = peer_row(s.peers[rank].headers, s.inbox.headers, index / s.slots * s.ranks + s.rank);
        store(header, s.form.by_token ? HEADER_ROW : HEADER_TARGETS + 2 * s.slots + index % s.slots, number);
    }
}

struct Posting {
    u8* row_to;  // null unless this slot is the token's first on its rank
    u32 rank;    // NONE if the slot has no expert
    u32 record, local;
};
static_assert(sizeof(Posting) <= DESTINATION_BYTES, "the launch plans size shared memory by this");

MO_INLINE u32 first_slot_on(const RankSetup& s, const Posting* list, u32 rank) {
    u32 slot = 0;
    while (slot < s.slots && list[slot].rank != rank) slot += 1;
    return slot;
}

MO_INLINE void list_postings(const PostArgs& a, u32 token, Posting* list) {
    const RankSetup& s = a.setup;
    sync_wave();  // the last token's may still be in use
    MO_NO_UNROLL for (u32 slot = wave_lane(); slot < s.slots; slot += LANES) {
        const u32 expert = posted_slot(afresh(a), token * s.slots + slot, nullptr), rank = rank_of_slot(s, expert);
        list[slot] = {nullptr, rank, token * s.ranks + s.rank, expert - first_of(s.experts, rank)};
    }
    sync_wave();
    MO_NO_UNROLL for (u32 slot = wave_lane(); slot < s.slots; slot += LANES) {
        Posting& to = list[slot];
        if (to.rank == NONE || first_slot_on(s, list, to.rank) != slot) continue;
        to.row_to = peer_row(s.peers[to.rank].rows, s.inbox.rows, to.record);
    }
    sync_wave();
}

// All of a header but the numbers. Ranks that the token does not visit are told so.
MO_INLINE void post_headers(const PostArgs& a, u32 token, const Posting* list) {
    const RankSetup& s = a.setup;
    const auto header_at = [&](u32 rank) { return peer_row(s.peers[rank].headers, s.inbox.headers, list[0].record); };
    MO_NO_UNROLL for (u32 rank = wave_lane(); rank < s.ranks; rank += LANES) {
        const bool visits = first_slot_on(s, list, rank) < s.slots;
        store(header_at(rank), HEADER_SOURCE, visits ? s.rank : NONE);
        if (visits) store(header_at(rank), HEADER_HOME, token * s.slots);
    }
    MO_NO_UNROLL for (u32 pair = wave_lane(); pair < s.slots * s.slots; pair += LANES) {
        const Posting& leader = list[pair / s.slots];
        if (!leader.row_to) continue;
        const u32 slot = pair % s.slots;
        const bool is_member = list[slot].rank == leader.rank;
        u8* header = header_at(leader.rank);
        store(header, HEADER_TARGETS + slot, is_member ? list[slot].local : NONE);
        store(header, HEADER_TARGETS + s.slots + slot, is_member ? a.tokens.weights[token * s.slots + slot] : 0);
    }
}

MO_INLINE void post(const PostArgs& a) {
    const RankSetup& s = a.setup;
    if (s.plan.state->failure) return;
    if (a.replicas.words && !a.repeats) first_block_leads(s.plan.gate, [&] { take_turn(afresh(a)); });
    if (block_index() == grid_blocks() - 1) number_assignments(afresh(a));
    const Share share = wave_share(a.tokens.tiling, a.tokens.columns);
    Posting* list = reinterpret_cast<Posting*>(shared_memory()) + wave_in_block() * s.slots;
    for (u32 token = share.first_row; token < a.tokens.rows.count; token += share.step) {
        list_postings(afresh(a), token, list);
        if (share.begin == 0) post_headers(afresh(a), token, list);
        send_token(afresh(a).tokens, afresh(s), token, share, list);
    }
    last_block_signals(afresh(s), [&] { s.plan.state->steps += 1; });
}

}  // namespace mo
