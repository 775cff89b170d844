"""Runs an MoE block on NumPy arrays, and checks it against NumPy."""

import moeity
import numpy as np

random = np.random.default_rng(0)
shapes = [(5, 16), (8, 16), (8, 32, 16), (8, 32, 16), (8, 16, 32)]
hidden, router, gate, up, down = (random.standard_normal(it, np.float32) / 4 for it in shapes)

layer = moeity.Layer(moeity.Spec(experts=8, top_k=1, renormalize=True))
output = layer.forward(hidden, router, moeity.GatedMlp(gate, up, down))

for x, found in zip(hidden, output, strict=True):
    expert = np.argmax(router @ x)
    inner = gate[expert] @ x / (1 + np.exp(-gate[expert] @ x)) * (up[expert] @ x)
    np.testing.assert_allclose(found, down[expert] @ inner, atol=1e-5)
print(f"moeity {moeity.__version__} gives {output.shape} {output.dtype}")
