// Writing tokens to their ranks. A row's place follows from the counts, so no peer's memory is read
// and no atomic is remote. A token is read once, and crosses to a rank once in a round.

#pragma once

#include "arch/target.h"
#include "common/access.h"
#include "common/assignments.h"
#include "common/record.h"
#include "common/replicas.h"
#include "common/threads.h"
#include "exchange/gate.h"
#include "exchange/handshake.cu"
#include "exchange/outgoing.h"
#include "exchange/peers.h"
#include "generated.h"
#include "rows/share.h"

namespace mo {

MO_INLINE void find_ranks(const RanksArgs& a) {
    const RankSetup& s = a.setup;
    u32* own_turn = s.sent.counts + s.buckets.counted + STAMP_OWN_TURN;
    // It is read once for all blocks, since another stream may take the next turn meanwhile.
    const auto note_turn = [&] {
        if (thread_index() == 0) *own_turn = a.replicas.words[STAMP_TURN];
    };
    if (a.replicas.words) first_block_leads(s.plan.gate, note_turn);
    const u32 turn = a.replicas.words ? *own_turn : 0;
    const auto slot_of = [&](u32 index, u32* status) {
        const u32 expert = target_of(a.assignments, index, status).global;
        return expert == NONE ? NONE : slot_by_token(s, a.replicas, index, expert, turn);
    };
    const auto rank_of = [&](u32 slot) { return slot == NONE ? NONE : owner_of(s.experts, slot); };
    const bool records = is_recording(a.record);
    for (u32 index = thread_in_grid(); index < a.count; index += grid_threads()) {
        const u32 slot = slot_of(index, a.status);
        if (records && slot != NONE) atomic_add_global(s.sent.slot_counts + slot, 1);
        u32 rank = rank_of(slot);
        for (u32 earlier = index - index % s.slots; earlier < index; ++earlier) {
            if (rank_of(slot_of(earlier, nullptr)) == rank) rank = NONE;
        }
        s.sent.returned[index] = rank;
    }
}

// Where one of a token's slots goes. Slots with the same rank and round share a record.
struct Destination {
    u8* row_to;  // null unless this slot leads a record that is sent now
    u32 rank;    // NONE if the slot has no expert
    u32 round, record, row, target;
    u32 leader;  // the record's first slot
    u32 home, return_row;
};
static_assert(sizeof(Destination) == DESTINATION_BYTES, "the launch plans size shared memory by this");

// Runs `work(slot)` for each of a token's slots that has an expert, and then lets the wave see it.
template <class Work>
MO_INLINE void for_each_destination(const RankSetup& s, const Destination* list, Work work) {
    for (u32 slot = wave_lane(); slot < s.slots; slot += LANES) {
        if (list[slot].rank != NONE) work(slot);
    }
    sync_wave();
}

// The expert slot that takes an assignment, or NONE.
MO_INLINE u32 expert_slot(const SendArgs& a, u32 index) {
    const RankSetup& s = a.handshake.setup;
    const u32 expert = target_of(a.tokens.assignments, index, nullptr).global;
    if (expert == NONE || !a.handshake.replicas.words) return expert;
    if (s.form.by_token) {
        return slot_by_token(s, a.handshake.replicas, index, expert, s.sent.counts[s.buckets.counted + STAMP_OWN_TURN]);
    }
    const Replicas replicas = replicas_of(a.handshake.replicas, expert);
    u32 number = s.sent.positions[index] - s.sent.offsets[expert], replica = 0;
    while (replica + 1 < replicas.count && number >= s.sent.slot_counts[replicas.slots[replica]]) {
        number -= s.sent.slot_counts[replicas.slots[replica++]];
    }
    return replicas.slots[replica];
}

MO_INLINE Destination destination_of(const SendArgs& a, u32 index, u32 expert) {
    const RankSetup& s = a.handshake.setup;
    Destination to = {nullptr, NONE, NONE, 0, 0, 0, NONE, 0, 0};
    if (expert == NONE) return to;
    to.rank = owner_of(s.experts, expert);
    const BucketPlan plan = s.plan.buckets[s.form.by_token ? to.rank : expert];
    const u32 number = s.sent.positions[index] + plan.number_shift;
    to.round = (plan.start + number) / s.limits.round_rows;
    to.record = number + plan.record_shift;
    to.row = number + plan.row_shift;
    to.target = s.form.by_token ? expert - first_of(s.experts, to.rank) : to.row;
    return to;
}

// Finds where a record goes, and which of our return rows will answer it. These follow one another
// by rank and round.
MO_INLINE void place_record(const SendArgs& a, u32 token, Destination* list, u32 slot, bool writes_index) {
    const RankSetup& s = a.handshake.setup;
    Destination& to = list[slot];
    u32 before = 0, returns = 0;
    for (u32 other = 0; other < s.slots; ++other) {
        const u32 leader = list[other].leader;
        if (leader == NONE || (s.form.reduces && leader != other)) continue;
        const u32 rank = list[leader].rank;
        before += rank < to.rank || (rank == to.rank && list[leader].round < to.round);
        returns += leader == slot;
    }
    to.return_row = to.home = token * s.limits.token_returns + before;
    if (!has_flags(s)) {
        Cursor* cursor = s.plan.cursors + to.rank;
        to.record = cursor->start + atomic_add_global(&cursor->records, 1);
        to.home = atomic_add_global(&cursor->returns, returns);
        to.return_row = cursor->start * s.limits.padded_returns + to.home;
    }
    const u32 row = s.form.lands_in_layout ? to.row : to.record;
    if (to.record < s.limits.send_records && (!s.form.lands_in_layout || row < s.inbox.rows.count)) {
        to.row_to = peer_row(s.peers[to.rank].rows, s.inbox.rows, row);
    }
    if (!writes_index) return;

    // Partial sums take the token's routed slots in turn, which adds them in rank order.
    for (u32 other = 0, seen = 0; other < s.slots; ++other) {
        const u32 leader = list[other].leader;
        if (s.form.reduces ? leader == NONE : leader != slot) continue;
        if (!s.form.reduces || seen == before) {
            s.sent.returned[token * s.slots + other] = to.return_row + (s.form.reduces ? 0 : seen);
        }
        seen += 1;
    }
}

MO_INLINE void list_destinations(const SendArgs& a, u32 token, Destination* list, bool writes_index) {
    const RankSetup& s = a.handshake.setup;
    sync_wave();  // the last token's may still be in use
    for (u32 slot = wave_lane(); slot < s.slots; slot += LANES) {
        const u32 index = token * s.slots + slot, expert = expert_slot(afresh(a), index);
        list[slot] = destination_of(afresh(a), index, expert);
        if (writes_index && a.round == 0) s.sent.returned[index] = NONE;
        const Record& record = afresh(a).handshake.record;
        if (writes_index && records_ids(record)) record_id(record, a.tokens.assignments, index, expert);
    }
    sync_wave();
    for_each_destination(s, list, [&](u32 slot) {
        // By token only the first slot on a rank was counted, so the others' rounds mean nothing.
        u32 leader = 0;
        while (list[leader].rank != list[slot].rank || (!s.form.by_token && list[leader].round != list[slot].round)) {
            leader += 1;
        }
        list[slot].leader = leader;
    });
    for_each_destination(s, list, [&](u32 slot) {
        if (list[slot].leader == slot && list[slot].round == a.round) place_record(afresh(a), token, list, slot, writes_index);
    });
}

MO_INLINE u32 header_word(const SendArgs& a, u32 token, const Destination* list, u32 leader, u32 word) {
    const RankSetup& s = a.handshake.setup;
    if (word == HEADER_SOURCE) return s.rank;
    if (word == HEADER_HOME) return list[leader].home;
    if (word == HEADER_ROW) return list[leader].row;
    const u32 slot = (word - HEADER_TARGETS) % s.slots;
    const bool is_member = list[slot].leader == leader;
    if (word < HEADER_TARGETS + s.slots) return is_member ? list[slot].target : NONE;
    return is_member ? a.tokens.weights[token * s.slots + slot] : 0;
}

MO_INLINE void write_headers(const SendArgs& a, u32 token, const Destination* list) {
    const RankSetup& s = a.handshake.setup;
    for (u32 slot = 0; slot < s.slots; ++slot) {
        const Destination& to = list[slot];
        const bool is_hole =
            has_flags(s) && !s.form.by_token && to.round == a.round && to.record < s.limits.send_records;
        if (!to.row_to && !is_hole) continue;
        u8* header = peer_row(s.peers[to.rank].headers, s.inbox.headers, to.record);
        if (!to.row_to) {
            if (wave_lane() == 0) store(header, HEADER_SOURCE, NONE);
            continue;
        }
        for (u32 word = wave_lane(); word < HEADER_TARGETS + 2 * s.slots; word += LANES) {
            store(header, word, header_word(a, token, list, slot, word));
        }
    }
}

// Whether the token has a slot in this round. If not, it need not even be read.
MO_INLINE bool travels_in(u32 round, const RankSetup& s, const Destination* list) {
    bool travels = false;
    MO_NO_UNROLL for (u32 slot = wave_lane(); slot < s.slots; slot += LANES) travels |= list[slot].round == round;
    return wave_ballot(travels) != 0;
}

MO_INLINE void send(const SendArgs& a) {
    meet_first<Plans::A_STEP>(a.handshake);
    const RankSetup& s = a.handshake.setup;
    if (a.round >= s.plan.state->rounds) return;
    const Share share = wave_share(a.tokens.tiling, a.tokens.columns);
    Destination* list = reinterpret_cast<Destination*>(shared_memory()) + wave_in_block() * s.slots;
    for (u32 token = share.first_row; token < afresh(a).tokens.rows.count; token += share.step) {
        list_destinations(afresh(a), token, list, share.begin == 0);
        if (!travels_in(afresh(a).round, afresh(s), list)) continue;
        if (share.begin == 0) write_headers(afresh(a), token, list);
        send_token(afresh(a).tokens, afresh(s), token, share, list);
    }
    if (has_flags(afresh(s))) last_block_signals(afresh(s), [] {});
}

}  // namespace mo
