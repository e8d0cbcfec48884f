"""Tiny random models, a tokenizer and rows."""

import copy
import functools
import random

import tokenizers
import torch
import transformers

VOCABULARY = 320
END, PAD, USER, ASSISTANT, BOS = range(5)
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
WORDS = "the cat sat on a mat and then ran far away from home to see seven green hills".split()  # noqa: SIM905


def sentence(draw, least=2, most=12):
    return " ".join(draw.choices(WORDS, k=draw.randint(least, most)))


def turn(role, content):
    return [{"role": role, "content": content}]


def answers(count, seed=0):
    """Conversational rows with `prompt` and `completion`, for SFT."""
    rng = random.Random(seed)
    return [
        {"prompt": turn("user", sentence(rng)), "completion": turn("assistant", sentence(rng))} for _ in range(count)
    ]


def pairs(count, seed=0):
    """Conversational rows with `prompt`, `chosen` and `rejected`, for DPO and reward models."""
    others = answers(count, seed + 100)
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": other["completion"]}
        for row, other in zip(answers(count, seed), others, strict=True)
    ]


def judged(count, seed=0):
    """Conversational rows with `prompt`, `completion` and `label`, for KTO."""
    return [{**row, "label": number % 3 > 0} for number, row in enumerate(answers(count, seed))]


def prompts(count, seed=0):
    """Rows with a plain-text `prompt` and its `number`, for the online methods."""
    rng = random.Random(seed)
    return [{"prompt": sentence(rng, 4, 24), "number": number} for number in range(count)]


@functools.cache
def _core():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|end|>", "<|pad|>", "<|user|>", "<|assistant|>", "<|bos|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(WORDS)] * 4, trainer)
    return backend


def tokenizer(*, adds=None, **options):
    """A byte-level BPE tokenizer. `adds` is a template for the special tokens that it adds, such as "<|bos|> $A"."""
    backend = copy.deepcopy(_core())
    if adds:
        specials = [("<|bos|>", BOS), ("<|end|>", END)]
        backend.post_processor = tokenizers.processors.TemplateProcessing(adds, special_tokens=specials)
    defaults = {"eos_token": "<|end|>", "pad_token": "<|pad|>", "bos_token": "<|bos|>", "chat_template": TEMPLATE}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **{**defaults, **options})


_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_DELTA = {
    **_LLAMA,
    "num_hidden_layers": 3,
    "head_dim": 8,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
_QWEN4 = {
    **_DELTA,
    "layer_types": ["linear_attention", "indexed_attention", "linear_attention"],
    "rope_parameters": _MROPE,
    "hc_lowrank": 8,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 6,
    "indexer_compress_ratio": 3,
}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# One for each kind of layer that mixes tokens by other means than plain attention.
HYBRID = {
    "qwen3_5_text": {**_DELTA, "initializer_range": 0.1, "rope_parameters": _MROPE},
    "kimi_linear": {
        **_LLAMA,
        "num_key_value_heads": 4,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 8,
        "layer_types": ["linear_attention", "full_attention"],
        "mlp_layer_types": ["dense", "dense"],
        "linear_head_dim": 8,
        "linear_num_heads": 2,
    },
    "lfm2": {**_LLAMA, "layer_types": ["conv", "full_attention"]},
    "falcon_h1": {**_LLAMA, "mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 4},
    "qwen4_moe_text": {
        **_QWEN4,
        **_QWEN_EXPERTS,
        "shared_expert_intermediate_size": 16,
        "ple_layer_ids": [1],
        "ngram_vocab_size_base": 64,
    },
    "llama4_text": {
        **_LLAMA,
        "intermediate_size_mlp": 48,
        "head_dim": 8,
        "num_local_experts": 2,
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 6,
        "floor_scale": 60,
        "attn_scale": 1.0,
    },
    "gemma4_text": {
        **_LLAMA,
        **_MIXED,
        "num_hidden_layers": 4,
        "layer_types": _MIXED["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 16,
    },
}
# The configs of language models that take the packed path, of those that take the padded path, and of encoders.
PACKED = {
    "llama": _LLAMA,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128},
    "mistral": {**_LLAMA, "sliding_window": 6},
    "qwen2": {**_LLAMA, **_MIXED, "use_sliding_window": True},
    "qwen3": {**_LLAMA, "head_dim": 16, "tie_word_embeddings": True},
    "gemma2": {**_LLAMA, **_MIXED, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "gemma3_text": {**_LLAMA, **_MIXED},
    "phi": _LLAMA,
    "phi3": _LLAMA,
    "gpt_neox": {key: value for key, value in _LLAMA.items() if key != "num_key_value_heads"},
    "opt": {"hidden_size": 32, "ffn_dim": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "init_std": 0.2},
    "cohere": {**_LLAMA, "logit_scale": 0.5},
    "granite": {**_LLAMA, "logits_scaling": 3.0, "attention_multiplier": 0.2},
    "olmo2": _LLAMA,
    "glm4": {**_LLAMA, "head_dim": 8},
    "smollm3": {**_LLAMA, "no_rope_layers": [1, 0]},
    "mixtral": {**_LLAMA, **_EXPERTS},
    "gpt_oss": {**_LLAMA, **_MIXED, **_EXPERTS},
    **HYBRID,
}
PADDED = {
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
}
ENCODERS = {"distilbert": {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4}}


def model(kind="llama", *, seed=0, auto=transformers.AutoModelForCausalLM, **options):
    """A random model in eval mode. Its weights are large enough that entropies differ and a wrong mask shows."""
    common = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": END, "pad_token_id": PAD}
    settings = {**common, "initializer_range": 0.2, **{**PACKED, **PADDED, **ENCODERS}[kind], **options}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **settings)
    network = auto.from_config(config, attn_implementation="eager").eval()
    for name, weight in network.named_parameters():
        if name.endswith("A_log") and kind in HYBRID:  # as it starts, a state is forgotten within a token or two
            weight.data.uniform_(-4, -1)
        if name.endswith("q_norm.weight") and kind == "gemma4_text":  # nothing else scales its scores
            weight.data.fill_(len(weight) ** -0.5)
    return network


def scorer(kind="llama", **options):
    """A reward model: a sequence classifier with one label."""
    return model(kind, auto=transformers.AutoModelForSequenceClassification, **{"num_labels": 1, **options})


def saved(network, folder):
    """Save the model and a tokenizer, and return the path to load them from."""
    network.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def log_probs(network, tokens, temperature=1.0):
    """[tokens, vocabulary], from the model's own forward pass. Row i is the log-distribution after token i."""
    ids = torch.as_tensor(tokens, dtype=torch.long, device=network.device)[None]
    return (network(input_ids=ids, use_cache=False).logits[0] / temperature).log_softmax(-1)
