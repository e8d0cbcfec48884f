"""Writes families.md: `python docs/families.py`. It shrinks each family's default config, and probes a random model."""

import dataclasses
import logging
from pathlib import Path

import torch
import transformers

from abreast.model.probe import probe_policy
from abreast.model.routing import find_routers

_INTRODUCTION = """\
# Model families

The [path](design.md#which-models-take-the-fast-path) that the probe gives a tiny random model of each family, by its
`model_type`. A multimodal checkpoint takes that of its text model. A family that is not listed is probed alike,
and the log says what was found. `python docs/families.py` writes this page.

| Family | Layers besides full attention | Path | [Routing replay](hybrid.md#routing-replay) |
|---|---|---|---|
"""

# Each size goes to the configs that have a field of its name.
_SIZES = {
    1: "first_k_dense_replace n_group topk_group n_groups indexer_kv_heads",
    2: "num_experts_per_tok top_k_experts linear_num_key_heads o_groups",
    4: """num_hidden_layers num_attention_heads num_key_value_heads num_experts num_local_experts n_routed_experts
        linear_num_heads linear_num_value_heads mamba_n_heads mamba_num_heads indexer_compress_ratio""",
    8: """qk_rope_head_dim qk_nope_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_state
        ssm_state_size state_size hc_lowrank laurel_rank o_lora_rank sliding_window attention_chunk_size
        indexer_budget""",
    16: """v_head_dim kv_lora_rank q_lora_rank mamba_head_dim mamba_chunk_size chunk_size hidden_size_per_layer_input
        index_n_heads index_head_dim index_topk indexer_n_heads""",
    32: """hidden_size intermediate_size intermediate_size_mlp moe_intermediate_size shared_intermediate_size
        shared_expert_intermediate_size moe_shared_expert_intermediate_size""",
    64: "vocab_size vocab_size_per_layer_input mamba_d_ssm",
}
_PLAIN = """
    bloom cohere deepseek_v3 deepseek_v32 falcon_h1 gemma2 gemma3_text glm4 glm4_moe glm4_moe_lite glm_moe_dsa gpt2
    gpt_neox gpt_oss granite llama llama4_text mamba minimax_m2 ministral3 mistral mixtral olmo2 olmo3 olmo_hybrid
    phi3 qwen2 qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next smollm3
"""
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
_INDEXED = {"indexer_head_dim": 256}
FAMILIES = {name: {} for name in _PLAIN.split()} | {
    "bamba": {"attn_layer_indices": [1]},
    "deepseek_v4": {"num_key_value_heads": 1, "head_dim": 16, "partial_rotary_factor": 0.5, "qk_rope_head_dim": None},
    "gemma3n_text": _SLIDING | {"activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": _SLIDING | {"enable_moe_block": True},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm3": {"layer_types": ["conv", "sliding_attention", "conv", "full_attention"]},
    "ministral": {"head_dim": 8},
    "nemotron_h": {"layers_block_type": ["mamba", "moe", "attention", "mlp"]},
    "qwen4_text": _INDEXED,
    "qwen4_moe_text": _INDEXED | {"ple_layer_ids": [1], "ngram_vocab_size_base": 64},
}


def tiny_model(family: str) -> transformers.PreTrainedModel:
    config_class = transformers.CONFIG_MAPPING[family]
    fields = {field.name for field in dataclasses.fields(config_class)}
    sizes = {name: size for size, names in _SIZES.items() for name in names.split() if name in fields}
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1}
    if family == "gpt2":
        sizes = {"vocab_size": 64, "n_embd": 32, "n_layer": 2, "n_head": 4}
    torch.manual_seed(0)
    settings = {name: value for name, value in (sizes | tokens | FAMILIES[family]).items() if value is not None}
    return transformers.AutoModelForCausalLM.from_config(config_class(**settings))


def row(family: str) -> str:
    policy = probe_policy(tiny_model(family))
    layer_types = set(getattr(policy.model.config, "layer_types", None) or ()) - {"full_attention", "mlp", "moe"}
    layers = ", ".join(sorted(layer_type.replace("_", " ") for layer_type in layer_types))
    replay = "Yes" if policy.packed and find_routers(policy.model) else ""
    return f"| `{family}` | {layers} | {'Fast' if policy.packed else '**Padded**'} | {replay} |\n"


def page() -> str:
    return _INTRODUCTION + "".join(map(row, sorted(FAMILIES)))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    Path(__file__).with_suffix(".md").write_text(page())
