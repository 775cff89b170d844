// Routing: a team for each token, with N keys in each lane.

#pragma once

#include "arch/target.h"
#include "common/access.h"
#include "common/math.h"
#include "common/threads.h"
#include "generated.h"
#include "routing/select.h"
#include "routing/sort.cu"

namespace mo {

constexpr u32 SLOTS_IN_LANE = MAX_TOP_K / TEAM;

// Lane l holds slots l and l + 32.
struct Slots {
    u32 experts[SLOTS_IN_LANE];
    float weights[SLOTS_IN_LANE];
};

MO_INLINE void set_slot(Slots& slots, u32 slot, u32 expert, float weight) {
    MO_UNROLL for (u32 j = 0; j < SLOTS_IN_LANE; ++j) {
        if (slot == j * TEAM + own_lane()) {
            slots.experts[j] = expert;
            slots.weights[j] = weight;
        }
    }
}

struct Softmax {
    float largest, total;
};

template <u32 N>
MO_INLINE Softmax softmax_over(u32 (&keys)[N]) {
    u32 own = 0;
    MO_UNROLL for (u32 j = 0; j < N; ++j) own = greater(own, keys[j]);
    const float largest = from_key(team_max(own));
    float partial = 0.0f;
    in_batches(keys, [&](u32 (&batch)[BATCH<N>], u32) {
        MO_UNROLL for (u32 j = 0; j < BATCH<N>; ++j) {
            // That power is 0, and a branch around it would keep the others from overlapping.
            partial += exponential(batch[j] ? from_key(batch[j]) - largest : EXP_MIN);
        }
    });
    return {largest, team_sum(partial)};
}

// An exact division has a branch, so all powers come first and overlap.
template <u32 N>
MO_INLINE void logits_to_scores(u32 score, const Softmax& softmax, float (&x)[N]) {
    if (score == SIGMOID) {
        float powers[N];
        MO_UNROLL for (u32 j = 0; j < N; ++j) powers[j] = sigmoid_power(x[j]);
        MO_UNROLL for (u32 j = 0; j < N; ++j) x[j] = sigmoid_from(x[j], powers[j]);
    } else if (score == SQRT_SOFTPLUS) {
        MO_UNROLL for (u32 j = 0; j < N; ++j) x[j] = sqrt_softplus(x[j]);
    } else {
        MO_UNROLL for (u32 j = 0; j < N; ++j) x[j] = exponential(x[j] - softmax.largest);
        MO_UNROLL for (u32 j = 0; j < N; ++j) x[j] /= softmax.total;
    }
}

template <u32 N>
MO_INLINE void rank_by_score(const RouteArgs& a, const Softmax& softmax, u32 (&keys)[N]) {
    in_batches(keys, [&](u32 (&batch)[BATCH<N>], u32 first) {
        float bias[BATCH<N>] = {}, x[BATCH<N>];
        if (a.bias.address) load_interleaved(a.bias.address, a.bias.dtype, first, a.experts, bias);
        MO_UNROLL for (u32 j = 0; j < BATCH<N>; ++j) x[j] = batch[j] ? from_key(batch[j]) : 0.0f;
        if (!a.bias_on_logits) logits_to_scores(a.score, softmax, x);
        MO_UNROLL for (u32 j = 0; j < BATCH<N>; ++j) {
            batch[j] = batch[j] ? to_key(clean(x[j] + bias[j])) : 0;
        }
    });
    if (a.groups > 1) keep_best_groups(keys, a.groups, a.group_size, a.groups_kept, a.groups_by_two);
}

template <u32 N>
MO_INLINE float sparse_mixer_weight(float jitter, const Best& best, u32 (&keys)[N]) {
    const float largest = from_key(best.key);
    float partial = 0.0f;
    in_batches(keys, [&](u32 (&batch)[BATCH<N>], u32 first) {
        MO_UNROLL for (u32 j = 0; j < BATCH<N>; ++j) {
            const float x = from_key(batch[j]);
            const float size = magnitude(x) > largest ? magnitude(x) : largest;
            const bool is_close = batch[j] && largest - x <= 2.0f * jitter * size;
            const float share = is_close ? exponential(x - largest) : 0.0f;
            partial += first + j * TEAM == best.index ? 1.0f : share;
        }
    });
    return 1.0f / team_sum(partial);
}

MO_INLINE void take_given_ids(const RouteArgs& a, u32 token, Slots& slots) {
    const i64 wanted = a.given_rows.address ? load_integer(a.given_rows, token) : i64(token);
    const u32 row = in_range(wanted, a.given_table_rows, a.status, BAD_ID);
    MO_UNROLL for (u32 j = 0; j < SLOTS_IN_LANE; ++j) {
        const u32 slot = j * TEAM + own_lane();
        if (row == NONE || slot >= a.top_k) continue;
        const i64 id = load_integer(a.given_table, u64(row) * a.top_k + slot);
        slots.experts[j] = in_range(id, a.experts, a.status, BAD_ID);
    }
}

// Keys have lost the scores, so the few chosen ones are computed again from the cached logits.
MO_INLINE void weigh(const RouteArgs& a, const u8* logits, Softmax softmax, Slots& slots) {
    u32 largest = 0;
    MO_UNROLL for (u32 j = 0; j < SLOTS_IN_LANE; ++j) {
        if (slots.experts[j] == NONE) continue;
        slots.weights[j] = clean(load_float(logits, slots.experts[j], a.logits.dtype));
        largest = greater(largest, to_key(slots.weights[j]));
    }
    if (a.softmax_of_chosen) softmax = {from_key(team_max(largest)), 1.0f};

    float partial = 0.0f;
    MO_UNROLL for (u32 j = 0; j < SLOTS_IN_LANE; ++j) {
        if (slots.experts[j] == NONE) continue;
        float score[1] = {slots.weights[j]};
        logits_to_scores(a.score, softmax, score);
        slots.weights[j] = score[0];
        partial += score[0];
    }
    if (!a.renormalizes) return;
    const float sum = team_sum(partial) + a.eps;
    const float divisor = sum > a.floor ? sum : a.floor;
    MO_UNROLL for (u32 j = 0; j < SLOTS_IN_LANE; ++j) {
        if (slots.experts[j] != NONE) slots.weights[j] = divisor == 0.0f ? 0.0f : slots.weights[j] / divisor;
    }
}

template <u32 N>
MO_INLINE void take_top(const RouteArgs& a, u32 (&keys)[N], Slots& slots) {
    const bool mixes = a.score == SPARSE_MIXER;
    if constexpr (N <= FEW_KEYS) {
        if (u32 expert; !mixes && a.top_k < TEAM && rank_by_tags(keys, a.top_k, expert)) {
            slots.experts[0] = own_lane() < a.top_k ? expert : NONE;
            return;
        }
    }
    MO_NO_UNROLL for (u32 slot = 0; slot < a.top_k; ++slot) {
        const Best best = take_best(keys);
        set_slot(slots, slot, best.index, mixes ? sparse_mixer_weight(a.jitter, best, keys) : 0.0f);
    }
}

template <u32 N>
MO_INLINE void choose(const RouteArgs& a, u32 token, Slots& slots) {
    const u8* logits = row_at(a.logits, token);
    u32 keys[N] = {};
    in_batches(keys, [&](u32 (&batch)[BATCH<N>], u32 first) {
        float x[BATCH<N>];
        load_interleaved(logits, a.logits.dtype, first, a.experts, x);
        MO_UNROLL for (u32 j = 0; j < BATCH<N>; ++j) {
            batch[j] = first + j * TEAM < a.experts ? to_key(clean(x[j])) : 0;
        }
    });
    Softmax softmax = {};
    if (a.score == SOFTMAX && !a.softmax_of_chosen) softmax = softmax_over(keys);

    if (a.has_given_ids) {
        take_given_ids(a, token, slots);
    } else {
        if (!a.ranks_by_logit) rank_by_score(afresh(a), softmax, keys);
        take_top(a, keys, slots);
    }
    if (a.score != SPARSE_MIXER) weigh(afresh(a), logits, softmax, slots);
}

// A block that only helps with the sort's padding needs the counts, and writes no id.
MO_INLINE bool only_pads(const RouteArgs& a) { return a.sorts && block_index() > 0; }

MO_INLINE void count_slots(const RouteArgs& a, const Slots& slots) {
    MO_UNROLL for (u32 j = 0; j < SLOTS_IN_LANE; ++j) count_id(a.sort, slots.experts[j]);
    if (a.top_k + own_lane() < a.slots) count_id(a.sort, a.experts + own_lane());
}

template <u32 N>
MO_INLINE void route_token(const RouteArgs& a, u32 token) {
    const bool is_real = (!a.token_count.address || token < load_integer(a.token_count, 0)) &&
                         (!a.mask || a.mask[token]);
    Slots slots = {{NONE, NONE}, {}};
    if (is_real) choose<N>(a, token, slots);
    if (only_pads(a)) {
        if (is_real) count_slots(afresh(a), slots);
        return;
    }

    const u32 first = token * a.slots;
    MO_UNROLL for (u32 j = 0; j < SLOTS_IN_LANE; ++j) {
        const u32 slot = j * TEAM + own_lane(), expert = slots.experts[j];
        if (slot >= a.top_k) continue;
        float weight = slots.weights[j] * a.scale;
        if (a.expert_scales.address && expert != NONE) {
            weight *= load_float(a.expert_scales.address, expert, a.expert_scales.dtype);
        }
        store_integer(a.ids, first + slot, i32(expert));
        a.weights[first + slot] = expert == NONE ? 0.0f : weight;
    }
    const u32 shared_slot = a.top_k + own_lane();
    if (shared_slot < a.slots) {
        store_integer(a.ids, first + shared_slot, is_real ? i32(a.experts + own_lane()) : -1);
        a.weights[first + shared_slot] = is_real ? a.shared_weight : 0.0f;
    }
}

// One wave walks a sequence in order, and drops what each expert gets beyond its capacity.
MO_INLINE void enforce_capacity(const RouteArgs& a, u32 begin, u32 end) {
    u32* taken = shared_memory();
    for (u32 expert = wave_lane(); expert < a.experts; expert += LANES) taken[expert] = 0;
    sync_wave();
    for (u32 base = begin * a.slots; base < end * a.slots; base += LANES) {
        const u32 index = base + wave_lane();
        const u32 expert = index < end * a.slots ? u32(load_integer(a.ids, index)) : NONE;
        const u32 number = take_number(expert < a.experts, expert, a.experts, taken);
        if (expert < a.experts && number >= a.expert_capacity) {
            store_integer(a.ids, index, -1);
            a.weights[index] = 0.0f;
        }
    }
}

// With a capacity, a block's run of tokens is whole sequences. With the sort, each block takes them all.
template <u32 N>
MO_INLINE void route(const RouteArgs& a) {
    if (only_pads(a)) clear_cursors(afresh(a.sort));
    const u32 begin = a.sorts ? 0 : block_index() * a.block_run;
    const u32 end = lesser(begin + a.block_run, a.logits.count);
    for (u32 token = begin + thread_index() / TEAM; token < end; token += block_threads() / TEAM) {
        route_token<N>(afresh(a), token);
    }
    if (a.expert_capacity != NONE) {
        sync_block();
        for (u32 first = begin; wave_in_block() == 0 && first < end; first += a.sequence_length) {
            enforce_capacity(a, first, lesser(first + a.sequence_length, end));
        }
        if (a.sorts) sync_block();  // the sort takes over the shared memory
    }
    if (a.sorts) sort(afresh(a.sort), only_pads(a));
}

}  // namespace mo
