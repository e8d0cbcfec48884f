"""Tiny checkpoints with a vision tower. `AutoModelForCausalLM` keeps the text decoder of two, and lacks the third."""

import json
from pathlib import Path

import torch
import transformers

from tests import tiny

_TEXT = {
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "initializer_range": 0.2,
    "bos_token_id": tiny.BOS,
    "eos_token_id": tiny.END,
    "pad_token_id": tiny.PAD,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
_QWEN_TOWER = {**_TOWER, "depth": 1, "num_heads": 2, "out_hidden_size": 16, "num_position_embeddings": 4}
_LLAMA_TOWER = {**_TOWER, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 4}
_PROJECTOR = {"vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8}
FAMILIES = {
    "qwen3_5": ({**_HYBRID, "rope_parameters": _ROPE}, _QWEN_TOWER),
    "llama4": ({"intermediate_size_mlp": 16, "num_local_experts": 2}, {**_LLAMA_TOWER, **_PROJECTOR}),
    "qwen3_vl": ({"rope_parameters": _ROPE}, {**_QWEN_TOWER, "deepstack_visual_indexes": [0]}),
}
PROCESSOR = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 2}


def model(family, seed=0):
    text, vision = json.loads(json.dumps(FAMILIES[family]))
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, text_config={**_TEXT, **text}, vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def saved(family, folder, seed=0):
    tiny.saved(model(family, seed), folder)
    (Path(folder) / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return str(folder)


def load(folder):
    """As its own class, which must find every weight that it has and no other."""
    loaded, report = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert loaded.config.architectures == [type(loaded).__name__]
    return loaded
