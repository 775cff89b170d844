//! Published models' routers.

use moeity::{Router, Spec};

/// DeepSeek-V3, whose routing takes a bias.
pub fn deepseek_v3() -> Spec {
    Spec::new(256, 8).router(Router::sigmoid().groups(8, 4).renormalize_with(1e-20, 0.0).scale(2.5))
}

/// Qwen3-30B-A3B.
pub fn qwen3() -> Spec {
    like_qwen3(128, 8)
}

/// Qwen3's router, which is Mixtral's too, at any size.
pub fn like_qwen3(experts: usize, top_k: usize) -> Spec {
    Spec::new(experts, top_k).router(Router::softmax().renormalize())
}
