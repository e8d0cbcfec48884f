"""Tiny vision models with their processors, rows with pictures, and what the models' own code makes of those."""

import functools
import json
import random
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from abreast.model.processor import build_processor
from tests import tiny

TOKENS = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>", "video_token": "<|video|>"}
TOKENS |= {f"{name}_token": f"<{name}>" for name in ("audio", "boa", "eoa")}
_TILES = ["<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
_ROWS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
IMAGE, BOI, EOI, VIDEO = range(len(tiny.tokenizer()), len(tiny.tokenizer()) + 4)
# As SmolVLM's, it writes something else before a message that opens with an image.
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.content is string %} {{ m.content }}{% else %}"
    "{{ ' ' if m.content[0].type == 'text' }}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}{% endif %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

_SIZES = {"hidden_size": 16, "intermediate_size": 16, "initializer_range": 0.2}
_TEXT = {
    **_SIZES,
    "vocab_size": tiny.VOCABULARY + 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "bos_token_id": tiny.BOS,
    "eos_token_id": tiny.END,
    "pad_token_id": tiny.PAD,
}
_TOWER = {**_SIZES, "patch_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
_MROPE = {"rope_parameters": {"rope_theta": 10.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}}
_WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 4, "linear_value_head_dim": 4}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "router_aux_loss_coef": 0.0}
_QWEN_TOWER = {**_SIZES, "patch_size": 4, "depth": 2, "num_heads": 2, "out_hidden_size": 16}
_QWEN3_TOWER = {**_QWEN_TOWER, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
_QWEN_IDS = {"video_token_id": VIDEO, "vision_start_token_id": BOI, "vision_end_token_id": EOI}
_QWEN_IMAGES = ("Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}})
_TILED = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
_SQUARE = {"size": {"height": 16, "width": 16}, "crop_size": {"height": 16, "width": 16}}


def _qwen(text, tower):
    return {**_MROPE, **text}, tower, _QWEN_IDS, _QWEN_IMAGES, {}, "<boi><image><eoi>"


# The settings of the decoder, the tower, the whole, the image processor and the processor; and the template's image.
FAMILIES = {
    "idefics3": ({}, _TOWER, {"scale_factor": 2}, ("Idefics3", _TILED), {"image_seq_len": 4}, "<image>"),
    "qwen2_vl": _qwen({}, {**_QWEN_TOWER, "embed_dim": 16}),
    "qwen2_5_vl": _qwen({}, {**_QWEN_TOWER, "window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": _qwen({}, _QWEN3_TOWER),
    "qwen3_vl_moe": _qwen(_EXPERTS, _QWEN3_TOWER),
    "qwen3_5": _qwen(_DELTA, {**_QWEN_TOWER, "num_position_embeddings": 16}),
    "gemma3": (
        _WINDOW,
        _TOWER,
        {"mm_tokens_per_image": 16, "boi_token_index": BOI, "eoi_token_index": EOI},
        ("Gemma3", {"size": _SQUARE["size"]}),
        {"image_seq_length": 16},
        "<boi>",
    ),
    "gemma4": (
        {
            **_WINDOW,
            "use_bidirectional_attention": "vision",
            "global_head_dim": 8,
            "hidden_size_per_layer_input": 4,
            "vocab_size_per_layer_input": _TEXT["vocab_size"],
        },
        {**_TOWER, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 64, "pooling_kernel_size": 2},
        {"video_token_id": VIDEO, "audio_config": None},
        ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70, "pooling_kernel_size": 2}),
        {},
        "\n\n<image>\n\n",
    ),
    "mistral3": (
        {"sliding_window": None},
        {**_TOWER, "head_dim": 8, "image_size": 32},
        {"spatial_merge_size": 2},
        ("Pixtral", {"size": {"longest_edge": 32}, "patch_size": 8}),
        {},
        "<image>",
    ),
    # It is not among those that are packed with images.
    "llava": (
        {},
        _TOWER,
        {},
        ("CLIP", _SQUARE),
        {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
        "<image>",
    ),
}
# Its own processor needs num2words, for video.
_BORROWED = {"image_seq_len": 4, "processor_class": "Idefics3Processor"}
FAMILIES["smolvlm"] = (*FAMILIES["idefics3"][:4], _BORROWED, "<image>")


class RowsOfPatches(transformers.ProcessorMixin):
    """Stands in for Mistral 3's processor, which cannot be imported without torchvision."""

    image_token = "<image>"

    def __init__(self, image_processor, tokenizer, chat_template=None):
        super().__init__(image_processor, tokenizer, chat_template=chat_template)

    def replace_image_token(self, image_inputs, image_idx, **_):
        rows, columns = (int(side) // 8 for side in image_inputs["image_sizes"][image_idx])
        return "<boi>".join(["<image>" * columns] * rows) + "<eoi>"


def model(family, seed=0):
    text, tower, whole = json.loads(json.dumps(FAMILIES[family][:3]))
    whole["image_token_index" if family in ("gemma3", "mistral3", "llava") else "image_token_id"] = IMAGE
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, text_config={**_TEXT, **text}, vision_config=tower, **whole)
    built = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for weight in built.parameters():  # a projector that starts at zero would hide the image
        if weight.ndim > 1 and not weight.any():
            torch.nn.init.normal_(weight, std=0.2)
    return built


def tokenizer(family):
    built = tiny.tokenizer(chat_template=TEMPLATE.replace("IMAGE", FAMILIES[family][5]))
    built.add_tokens([*TOKENS.values(), *_TILES, *_ROWS], special_tokens=True)
    built._set_model_specific_special_tokens(TOKENS)
    return built


def _files(family):
    (name, settings), own = FAMILIES[family][3:5]
    files = {"preprocessor_config.json": {"image_processor_type": f"{name}ImageProcessor", **settings}}
    return {name: json.dumps(value).encode() for name, value in {**files, "processor_config.json": own}.items()}


@functools.cache
def processor(family):
    if family == "mistral3":
        return RowsOfPatches(transformers.PixtralImageProcessorPil(**FAMILIES[family][3][1]), tokenizer(family))
    return build_processor(_files(family), tokenizer(family), family)


def saved(family, folder):
    model(family).save_pretrained(folder)
    tokenizer(family).save_pretrained(folder)
    for name, content in _files(family).items():
        Path(folder, name).write_bytes(content)
    return str(folder)


def picture(seed, size=None):
    size = size or [(24, 16), (16, 32), (32, 32)][seed % 3]
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8))


def question(count, text="what is it that you see here"):
    """A user's turn with so many images: one before the text, and the others after it."""
    parts = [{"type": "image"}] * min(count, 1) + [{"type": "text", "text": text}] + [{"type": "image"}] * (count - 1)
    return tiny.turn("user", parts)


def rows(counts):
    """Rows with so many images each, which have the same prompt but for those."""
    rng = random.Random(0)
    return [
        {
            "prompt": question(count),
            "images": [picture(3 * number + index) for index in range(count)],
            "completion": tiny.turn("assistant", tiny.sentence(rng)),
        }
        for number, count in enumerate(counts)
    ]


def inputs(family, messages, images, *, reply=False):
    """What the processor gives for a whole conversation."""
    own = processor(family)
    text = own.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=reply)
    return dict(own(text=[text], images=[images] if images else None, return_tensors="pt", add_special_tokens=False))


def log_probs(own_model, row, answer="completion"):
    """Of the answer's tokens, by the model's own forward pass."""
    family = own_model.config.model_type
    start = inputs(family, row["prompt"], row["images"], reply=True)["input_ids"].shape[1]
    whole = inputs(family, row["prompt"] + row[answer], row["images"])
    logits = own_model(**whole, use_cache=False).logits[0, start - 1 : -1]
    return logits.log_softmax(-1).gather(1, whole["input_ids"][0, start:, None])[:, 0]


def count_encodings(own_model):
    """A list that gets an entry at each pass of the tower."""
    calls = []
    own_model.get_encoder("image").register_forward_pre_hook(lambda *_: calls.append(None))
    return calls
