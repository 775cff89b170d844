// What lies between an expert's products, operation for operation as in moeity-core's `Activation`.

#pragma once

#include "arch/target.h"
#include "common/math.h"
#include "generated.h"

namespace mo {

// These two keep a NaN.
MO_INLINE float at_most(float x, float limit) { return x > limit ? limit : x; }
MO_INLINE float at_least(float x, float limit) { return x < limit ? limit : x; }

MO_INLINE float soft_cap(float x, float cap) { return cap * hyperbolic_tangent(x / cap); }

// The host has turned each activation into numbers for one formula, so that there is one sigmoid to compile.
MO_INLINE float of_gate(const Activation& f, float g) {
    if (f.kind == RELU) return at_least(g, 0.0f);
    if (f.kind == RELU_SQUARED) return at_least(g, 0.0f) * at_least(g, 0.0f);
    g = at_most(g, f.gate_limit);
    const float steep = f.slope * (f.kind == GELU ? g + GELU_CUBIC * g * g * g : g);
    return at_most((f.gate_cap > 0.0f ? soft_cap(g, f.gate_cap) : g) * sigmoid(steep), f.product_limit);
}

MO_INLINE float of_up(const Activation& f, float u) {
    if (f.up_cap > 0.0f) return soft_cap(u, f.up_cap);
    return at_least(at_most(u, f.up_limit), -f.up_limit) + f.up_offset;
}

// An output, from its row's sum and, if there is a gate, from the up row's.
MO_INLINE float activate(const ProductArgs& a, float sum, float up) {
    if (a.activation.kind == LINEAR) return sum;
    const float gate = of_gate(a.activation, sum);
    return a.pairing == UNPAIRED ? gate : gate * of_up(a.activation, up);
}

}  // namespace mo
