// From an id to its expert.

#pragma once

#include "arch/target.h"
#include "common/access.h"
#include "generated.h"

namespace mo {

// What an id stands for. An expert on another device has no local id.
struct Target {
    u32 global, local;
    bool is_identity;
};

// For an id that is in range, or NONE.
MO_INLINE Target target_of_id(const Assignments& a, u32 id, u32* status) {
    if (id >= a.experts) return {NONE, NONE, id != NONE};
    if (!a.map.address) return {id, id, false};
    return {id, in_range(load_integer(a.map, id), a.local_experts, status, BAD_ID), false};
}

MO_INLINE Target target_of(const Assignments& a, u32 index, u32* status) {
    const u32 id = in_range(load_integer(a.ids, index), a.experts + a.identity_experts, status, BAD_ID);
    return target_of_id(a, id, status);
}

}  // namespace mo
