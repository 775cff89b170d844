// Summing each token's rows: a gather, with no atomics.

#pragma once

#include "arch/target.h"
#include "common/access.h"
#include "common/assignments.h"
#include "common/math.h"
#include "generated.h"
#include "rows/share.h"
#include "rows/terms.h"

namespace mo {

MO_INLINE Term slot_term(const CombineArgs& a, u32 token, u32 slot) {
    if (slot == a.assignments.slots) {
        if (!a.shared.address) return {};
        const Values& gate = a.shared_gate;
        return term_of(a.shared, token, gate.address ? sigmoid(load_float(gate.address, token, gate.dtype)) : 1.0f);
    }
    const u32 index = token * a.assignments.slots + slot;
    const float weight = a.weights[index];
    const i32 position = i32(a.positions ? a.positions[index] : index);
    const Target target = target_of(a.assignments, index, a.status);
    if (target.is_identity && a.identity.address) return term_of(a.identity, token, weight);
    if (target.local == NONE) return {};
    const u32 row = in_range(position, a.rows.count, a.status, BAD_POSITION);
    return row == NONE ? Term{} : term_of(a.rows, row, a.weights_applied ? 1.0f : weight);
}

MO_INLINE void combine(const CombineArgs& a) {
    const Share share = wave_share(a.tiling, a.columns);
    const bool is_poisoned = a.poison && *a.poison;
    const u32 most = a.assignments.slots + 1;
    Term* terms = wave_list<Term>(most);
    for (u32 token = share.first_row; token < a.output.count; token += share.step) {
        const u32 count =
            fill_list(terms, is_poisoned ? 0 : most, [&](u32 slot) { return slot_term(a, token, slot); });
        const Sum sum = {terms, count, a.term_type, is_poisoned ? not_a_number() : 0.0f};
        add_terms(a.is_wide, sum, share, a.columns, row_at(a.output, token), a.output.dtype);
    }
}

}  // namespace mo
