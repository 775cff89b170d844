"""Each family with transformers' experts hook, built tiny, against the same model without it."""

import re

import pytest
import torch
import transformers
from moeity.transformers import MODEL_TYPES, swap_moe_blocks
from test_families import NEEDS, WITH_HOOK, by_key, config_class, modeling

pytestmark = pytest.mark.usefixtures("one_thread")
HIDDEN, VOCABULARY, LAYERS = 64, 64, 6
SIZES = {
    "num_experts num_local_experts n_routed_experts moe_num_experts": 8,
    "num_experts_per_tok moe_k moe_topk moe_top_k top_k_experts": 2,
    "hidden_size d_model": HIDDEN,
    "vocab_size vocab_size_per_layer_input": VOCABULARY,
    "pad_token_id bos_token_id eos_token_id": 0,
    "num_hidden_layers num_layers": LAYERS,
    "num_attention_heads num_key_value_heads": 2,
    "n_group topk_group": 2,
    "moe_intermediate_size expert_ffn_hidden_size": 8,
    "intermediate_size ffn_hidden_size": 24,
    "shared_expert_intermediate_size shared_intermediate_size share_expert_dim": 12,
    "moe_shared_expert_intermediate_size shared_experts_intermediate_size moe_hidden_size": 16,
    "q_lora_rank kv_lora_rank": 16,
    "max_position_embeddings": 256,
    "linear_num_heads linear_num_key_heads linear_num_value_heads index_n_heads": 2,
    "mamba_n_heads swa_num_attention_heads swa_num_key_value_heads": 2,
    "linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_state mamba_chunk_size": 16,
    "loop_layer_index_start loop_num_passes n_layers_per_attn_res_block": 2,
    "loop_layer_index_end": 4,
}


def rope(sections):
    return {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections}


# What a whole pass needs at these sizes.
ALSO_NEEDS = {
    "ernie4_5_vl_moe": {"num_attention_heads": 2, "rope_parameters": rope([6, 6, 4])},
    "glm4v_moe": {"rope_parameters": rope([2, 3, 3])},
    "kolibri1_1": {"index_num_heads": 1},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "step3p7": {"sliding_window": 8, "swiglu_limits": [0, 0, 0, 0, 3.0, 5.0]},
    "zaya": {"num_experts_per_tok": 1},
}


def text_config(family):
    kind = config_class(family)
    while inner := [key for key in ("thinker_config", "text_config") if key in kind.sub_configs]:
        found = kind.sub_configs[inner[0]]
        kind = type(getattr(kind(), inner[0])) if found is transformers.AutoConfig else found
    values = by_key(SIZES) | NEEDS.get(family, {})
    values = {key: value for key, value in values.items() if key in kind.__dataclass_fields__}
    return kind(**values | ALSO_NEEDS.get(family, {}))


def tiny_model(family):
    """The language model, with its head if that needs no other tower."""
    config = text_config(family)
    config._experts_implementation = "eager"
    kinds = [
        kind
        for ending in ("ForCausalLM", "(?<!PreTrained)Model")
        for name, kind in vars(modeling(family)).items()
        if re.fullmatch(rf"\w+{ending}", name) and getattr(kind, "config_class", 0) is type(config)
    ]
    model = kinds[0](config).eval()
    for name, weights in model.named_parameters():
        if ".experts." in name:
            # Large enough to reach the clamps.
            weights.normal_(std=0.5)
        elif weights.dim() == 2 and re.search(r"(gate|router)\.", name):
            weights.normal_(std=0.2)
    return model


def test_the_listed_families_are_those_with_the_hook():
    assert sorted(MODEL_TYPES) == sorted(WITH_HOOK)
    assert len(MODEL_TYPES) >= 70


@pytest.mark.parametrize("family", MODEL_TYPES)
@torch.no_grad()
def test_a_family_gives_the_plain_models_logits(family):
    model, tokens = tiny_model(family), torch.randint(1, VOCABULARY, (2, 7))
    mask = torch.tensor([[1] * 7, [0] * 3 + [1] * 4])

    def logits():
        return model(input_ids=tokens, attention_mask=mask, use_cache=False)[0][mask.bool()]

    expected = logits()
    model.set_experts_implementation("moeity")
    hooked = [it for it in model.modules() if hasattr(it, "is_concatenated")]
    assert {it.config._experts_implementation for it in hooked} == {"moeity"}
    torch.testing.assert_close(logits(), expected, rtol=1e-4, atol=1e-4)

    model.set_experts_implementation("eager")
    recorder = swap_moe_blocks(model).recorder
    recorder.start()
    torch.testing.assert_close(logits(), expected, rtol=1e-4, atol=1e-4)
    load = recorder.snapshot().logical.sum(1)
    assert load.max() > 0
    assert not (load % mask.sum().item()).any()

    # The experts count for enough that a fault in them would have been seen.
    for name, weights in model.named_parameters():
        if name.endswith("experts.down_proj"):
            weights.neg_()
    assert (logits() - expected).abs().max() > 1e-2
