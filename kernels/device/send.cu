// Writing tokens to their ranks. A row's place follows from the counts, so no peer's memory is read
// and no atomic is remote. A token is read once, and crosses to a rank once in a round.

namespace mo {

// By token a replica is chosen before anything is counted, so it follows from the token alone.
MO_INLINE u32 slot_by_token(const Wiring& w, const ReplicaTable& table, u32 index, u32 expert, u32 turn) {
    return table.words ? choose_slot(replicas_of(table, expert), index / w.slots + w.rank, turn) : expert;
}

MO_INLINE void find_ranks(const RanksArgs& a) {
    const Wiring& w = a.wiring;
    const u32 turn = a.replicas.words ? a.replicas.words[STAMP_TURN] : 0;
    if (a.replicas.words && thread_in_grid() == 0) w.sent_counts[w.counted + STAMP_OWN_TURN] = turn;
    const auto slot_of = [&](u32 index, u32* status) {
        const u32 expert = target_of(a.assignments, index, status).global;
        return expert == NONE ? NONE : slot_by_token(w, a.replicas, index, expert, turn);
    };
    const auto rank_of = [&](u32 slot) { return slot == NONE ? NONE : owner_of(w.experts, slot); };
    const bool records = is_recording(a.record);
    for (u32 index = thread_in_grid(); index < a.count; index += grid_threads()) {
        const u32 slot = slot_of(index, a.status);
        if (records && slot != NONE) atomic_add_global(w.slot_counts + slot, 1);
        u32 rank = rank_of(slot);
        for (u32 earlier = index - index % w.slots; earlier < index; ++earlier) {
            if (rank_of(slot_of(earlier, nullptr)) == rank) rank = NONE;
        }
        w.returned[index] = rank;
    }
}

// One slot's way to its expert. Slots with the same rank and round share a record.
struct Trip {
    u8* row_to;  // null unless this slot leads a record that is sent now
    u32 rank;    // NONE if the slot has no expert
    u32 round, record, row, target;
    u32 leader;  // the record's first slot
    u32 home, return_row;
};
static_assert(sizeof(Trip) == TRIP_BYTES, "the launch plans size shared memory by this");

// Runs `work(slot)` for each of a token's slots that has an expert, and then lets the wave see it.
template <class Work>
MO_INLINE void for_each_trip(const Wiring& w, const Trip* trips, Work work) {
    for (u32 slot = wave_lane(); slot < w.slots; slot += LANES) {
        if (trips[slot].rank != NONE) work(slot);
    }
    sync_wave();
}

// The expert slot that takes an assignment, or NONE.
MO_INLINE u32 expert_slot(const SendArgs& a, u32 index) {
    const Wiring& w = a.wiring;
    const u32 expert = target_of(a.assignments, index, nullptr).global;
    if (expert == NONE || !a.replicas.words) return expert;
    if (w.by_token) return slot_by_token(w, a.replicas, index, expert, w.sent_counts[w.counted + STAMP_OWN_TURN]);
    const Replicas replicas = replicas_of(a.replicas, expert);
    u32 number = w.sent_positions[index] - w.sent_offsets[expert], replica = 0;
    while (replica + 1 < replicas.count && number >= w.slot_counts[replicas.slots[replica]]) {
        number -= w.slot_counts[replicas.slots[replica++]];
    }
    return replicas.slots[replica];
}

MO_INLINE Trip trip_of(const SendArgs& a, u32 index, u32 expert) {
    const Wiring& w = a.wiring;
    Trip trip = {nullptr, NONE, NONE, 0, 0, 0, NONE, 0, 0};
    if (expert == NONE) return trip;
    trip.rank = owner_of(w.experts, expert);
    const BucketPlan plan = w.plans[w.by_token ? trip.rank : expert];
    const u32 number = w.sent_positions[index] + plan.number_shift;
    trip.round = (plan.start + number) / w.round_rows;
    trip.record = number + plan.record_shift;
    trip.row = number + plan.row_shift;
    trip.target = w.by_token ? expert - first_of(w.experts, trip.rank) : trip.row;
    return trip;
}

// Finds where a record goes, and which of our return rows will answer it. These follow one another
// by rank and round.
MO_INLINE void place_record(const SendArgs& a, u32 token, Trip* trips, u32 slot, bool writes_index) {
    const Wiring& w = a.wiring;
    Trip& trip = trips[slot];
    u32 before = 0, returns = 0;
    for (u32 other = 0; other < w.slots; ++other) {
        const u32 leader = trips[other].leader;
        if (leader == NONE || (w.reduces && leader != other)) continue;
        const u32 rank = trips[leader].rank;
        before += rank < trip.rank || (rank == trip.rank && trips[leader].round < trip.round);
        returns += leader == slot;
    }
    trip.return_row = trip.home = token * w.token_returns + before;
    if (!has_flags(w)) {
        Cursor* cursor = w.cursors + trip.rank;
        trip.record = cursor->start + atomic_add_global(&cursor->records, 1);
        trip.home = atomic_add_global(&cursor->returns, returns);
        trip.return_row = cursor->start * w.padded_returns + trip.home;
    }
    if (trip.record < w.send_records) trip.row_to = peer_row(w.peers[trip.rank].rows, w.inbox, trip.record);
    if (!writes_index) return;

    // Partial sums take the token's routed slots in turn, which adds them in rank order.
    for (u32 other = 0, seen = 0; other < w.slots; ++other) {
        const u32 leader = trips[other].leader;
        if (w.reduces ? leader == NONE : leader != slot) continue;
        if (!w.reduces || seen == before) w.returned[token * w.slots + other] = trip.return_row + (w.reduces ? 0 : seen);
        seen += 1;
    }
}

MO_INLINE void list_trips(const SendArgs& a, u32 token, Trip* trips, bool writes_index) {
    const Wiring& w = a.wiring;
    sync_wave();  // the last token's may still be in use
    for (u32 slot = wave_lane(); slot < w.slots; slot += LANES) {
        const u32 index = token * w.slots + slot, expert = expert_slot(afresh(a), index);
        trips[slot] = trip_of(afresh(a), index, expert);
        if (writes_index && a.round == 0) w.returned[index] = NONE;
        if (writes_index && records_ids(afresh(a).record)) record_id(afresh(a).record, a.assignments, index, expert);
    }
    sync_wave();
    for_each_trip(w, trips, [&](u32 slot) {
        // By token only the first slot on a rank was counted, so the others' rounds mean nothing.
        u32 leader = 0;
        while (trips[leader].rank != trips[slot].rank || (!w.by_token && trips[leader].round != trips[slot].round)) {
            leader += 1;
        }
        trips[slot].leader = leader;
    });
    for_each_trip(w, trips, [&](u32 slot) {
        if (trips[slot].leader == slot && trips[slot].round == a.round) place_record(a, token, trips, slot, writes_index);
    });
}

MO_INLINE u32 header_word(const SendArgs& a, u32 token, const Trip* trips, u32 leader, u32 word) {
    const Wiring& w = a.wiring;
    if (word == HEADER_SOURCE) return w.rank;
    if (word == HEADER_HOME) return trips[leader].home;
    if (word == HEADER_ROW) return trips[leader].row;
    const u32 slot = (word - HEADER_TARGETS) % w.slots;
    const bool is_member = trips[slot].leader == leader;
    if (word < HEADER_TARGETS + w.slots) return is_member ? trips[slot].target : NONE;
    return is_member ? a.weights[token * w.slots + slot] : 0;
}

MO_INLINE void write_headers(const SendArgs& a, u32 token, const Trip* trips) {
    const Wiring& w = a.wiring;
    for (u32 slot = 0; slot < w.slots; ++slot) {
        const Trip& trip = trips[slot];
        const bool is_hole = has_flags(w) && !w.by_token && trip.round == a.round && trip.record < w.send_records;
        if (!trip.row_to && !is_hole) continue;
        u8* header = peer_row(w.peers[trip.rank].headers, w.headers, trip.record);
        if (!trip.row_to) {
            if (wave_lane() == 0) store(header, HEADER_SOURCE, NONE);
            continue;
        }
        for (u32 word = wave_lane(); word < HEADER_TARGETS + 2 * w.slots; word += LANES) {
            store(header, word, header_word(a, token, trips, slot, word));
        }
    }
}

MO_INLINE void send_scales(const SendArgs& a, u32 token, const Trip* trips) {
    const Wiring& w = a.wiring;
    const auto to = [&](u32 slot) {
        const Trip& trip = trips[slot];
        return trip.row_to ? address_of(peer_row(w.peers[trip.rank].scales, w.inbox_scales, trip.record)) : 0;
    };
    if (a.scales_are_words) {
        spread_units<u32>(row_at(a.scales, token), 0, a.scale_bytes, w.slots, to);
    } else {
        spread_units<u8>(row_at(a.scales, token), 0, a.scale_bytes, w.slots, to);
    }
}

// Whether the token has a slot in this round. If not, it need not even be read.
MO_INLINE bool travels_in(u32 round, const Wiring& w, const Trip* trips) {
    bool travels = false;
    MO_NO_UNROLL for (u32 slot = wave_lane(); slot < w.slots; slot += LANES) travels |= trips[slot].round == round;
    return wave_ballot(travels) != 0;
}

MO_INLINE void send(const SendArgs& a) {
    const Wiring& w = a.wiring;
    if (a.round >= w.state->rounds) return;
    const Share share = wave_share(a.tiling, a.row_bytes);
    Trip* trips = reinterpret_cast<Trip*>(shared_memory()) + wave_in_block() * w.slots;
    for (u32 token = share.first_row; token < a.rows.count; token += share.step) {
        list_trips(afresh(a), token, trips, share.begin == 0);
        if (!travels_in(a.round, w, trips)) continue;
        spread(a.is_wide, row_at(a.rows, token), share.begin, share.end, w.slots,
               [&](u32 slot) { return address_of(trips[slot].row_to); });
        if (share.begin != 0) continue;
        write_headers(afresh(a), token, trips);
        if (a.scale_bytes) send_scales(afresh(a), token, trips);
    }
    if (has_flags(w)) fence_system();
}

}  // namespace mo
