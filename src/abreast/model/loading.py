"""Loading a model, or an adapter with its base, by name or path, and making it ready to train."""

import copy
import functools
import json
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import torch
import transformers
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
)
from transformers.utils import cached_file

from abreast.errors import InputError
from abreast.log import count, logger
from abreast.model.introspection import has_adapter, vocab_size
from abreast.model.streaming import PartialLoader

if TYPE_CHECKING:
    from peft import PeftConfig
    from transformers.models.auto.auto_factory import _BaseAutoModelClass as AutoModel

Task = Literal["CausalLM", "SequenceClassification"]
LoadOptions = Mapping[str, object]  # keyword arguments of `from_pretrained`

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")
_ADAPTER_OPTIONS = ("adapter_name", "is_trainable", "autocast_adapter_dtype")
_ONE_DEVICE = "A process uses one device: remove device_map, and start a process for each."


class _SavedConfig(TypedDict, total=False):
    """The keys of a `config.json` that decide which class loads it, and in which dtype."""

    model_type: str
    architectures: list[str] | None
    auto_map: dict[str, str]
    is_encoder_decoder: bool
    dtype: str | None
    torch_dtype: str | None  # its name before transformers 5
    text_config: "_SavedConfig"


def load_model(
    model: str | os.PathLike[str] | PreTrainedModel, options: LoadOptions, task: Task = "CausalLM"
) -> PreTrainedModel:
    """Load in float32, unless `options` say otherwise. A model that is loaded already is returned as it is."""
    options = {key: value for key, value in options.items() if value is not None}
    if not isinstance(model, str | os.PathLike):
        if unused := sorted(options.keys() - {"trust_remote_code"}):
            raise InputError(
                f"model_init_kwargs and quantization_config ({', '.join(unused)}) apply while a model is loaded, "
                "and this one is loaded already. Pass the model's name, or remove them."
            )
        return model
    name = os.fspath(model)
    options["dtype"] = options.pop("torch_dtype", options.get("dtype", "float32"))
    if options.get("device_map") in ("auto", "balanced", "sequential"):
        if torch.accelerator.device_count() > int(os.environ.get("LOCAL_WORLD_SIZE", "1")):
            raise InputError(f"device_map={options['device_map']!r} spreads a model over devices. {_ONE_DEVICE}")
        logger.info(f"device_map={options.pop('device_map')!r} has no effect: each process has one device.")
    if find_file(name, "adapter_config.json", options):
        return _load_adapter(name, options, task)
    return _from_pretrained(auto_class(name, options, task), name, options)


def stored_dtype(name: str, options: LoadOptions, peft_config: "PeftConfig | None" = None) -> torch.dtype:
    """The dtype that a checkpoint's config names, or for a saved adapter its base's.

    It is float32 if the adapter, saved or about to be made from `peft_config`, would be rounded by a narrower base.
    """
    if find_file(name, "adapter_config.json", options):
        import peft

        hub_options = _select(options, *_HUB_OPTIONS)
        peft_config = peft.PeftConfig.from_pretrained(name, **hub_options)
        # peft loads all else, such as modules_to_save and added tokens, in the base's dtype.
        if any(".lora_" not in key for key in peft.load_peft_weights(name, "cpu", **hub_options)):
            return torch.float32
        name, options = peft_config.base_model_name_or_path, _base_options(peft_config, options)
    if peft_config is not None and not _is_plain_lora(peft_config):
        return torch.float32
    config = _read_config(name, options)
    sections = config, config.get("text_config") or {}
    dtype = next(filter(None, (section.get("dtype") or section.get("torch_dtype") for section in sections)), None)
    return {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(str(dtype), torch.float32)


def load_reward_model(name: str, options: dict[str, Any]) -> PreTrainedModel:
    """A trained sequence classifier, or an adapter for one. A checkpoint without the classifier's head is refused."""
    if find_file(name, "adapter_config.json", options):
        options = {**options, "num_labels": 1, "ignore_mismatched_sizes": True}
        return _load_adapter(name, options, "SequenceClassification")
    auto = auto_class(name, options, "SequenceClassification")
    model, report = auto.from_pretrained(name, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{name} is not a reward model: it has no weights for {missing[0]}, so its rewards would be noise."
        )
    return model


def auto_class(name: str, options: LoadOptions, task: Task) -> "type[AutoModel]":
    """The `AutoModelFor...` that loads all of a checkpoint.

    `AutoModelForCausalLM` does not know most multimodal checkpoints, and of the others it keeps only the text decoder.
    """
    config = _read_config(name, options)
    if options.get("trust_remote_code"):
        for suffix in (task, "ImageTextToText") if task == "CausalLM" else (task,):
            if f"AutoModelFor{suffix}" in config.get("auto_map", {}):
                return getattr(transformers, f"AutoModelFor{suffix}")
    model_type = config.get("model_type", "")
    multimodal = model_type in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES and not config.get("is_encoder_decoder")
    if task == "SequenceClassification":
        if multimodal and model_type not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
            raise InputError(
                f"{name} cannot be a reward model: transformers has no sequence classifier for {model_type}. "
                "Use a text-only checkpoint of that family."
            )
        return transformers.AutoModelForSequenceClassification
    text_only = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type) in (config.get("architectures") or ())
    return transformers.AutoModelForMultimodalLM if multimodal and not text_only else transformers.AutoModelForCausalLM


def find_file(source: str | os.PathLike[str], name: str, options: LoadOptions) -> str | None:
    """The local path of a file of a saved model, which is on disk or on the hub. None if it has no such file."""
    return cached_file(
        os.fspath(source),
        name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **_select(options, *_HUB_OPTIONS),
    )


def load_saved_tokenizer(name: str, options: LoadOptions) -> PreTrainedTokenizerBase:
    return transformers.AutoTokenizer.from_pretrained(name, **_select(options, *_HUB_OPTIONS, "trust_remote_code"))


def _from_pretrained(auto: "type[AutoModel]", name: str, options: dict[str, Any]) -> PreTrainedModel:
    """Under FSDP2 the `device_map` is a `PartialLoader`."""
    if isinstance(loader := options.get("device_map"), PartialLoader):
        return loader.load(functools.partial(auto.from_pretrained, name), options)
    return auto.from_pretrained(name, **options)


def _read_config(name: str, options: LoadOptions) -> _SavedConfig:
    file = find_file(name, "config.json", options)
    return json.loads(Path(file).read_text(encoding="utf-8")) if file else {}


def _select(options: LoadOptions, *keys: str) -> dict[str, Any]:
    return {key: options[key] for key in keys if key in options}


# Adapters


def add_adapter(
    model: PreTrainedModel, peft_config: "PeftConfig | None", new_tokens: Sequence[int] = ()
) -> PreTrainedModel:
    """Wrap the model in a new adapter, if there is a config. It also trains the embeddings of `new_tokens`."""
    if peft_config is None:
        return model
    if has_adapter(model):
        raise InputError("The model has an adapter already. Remove peft_config, or merge that adapter first.")
    import peft

    _require_base_weights(model, peft_config)
    return peft.get_peft_model(model, _training_tokens(model, peft_config, new_tokens) if new_tokens else peft_config)


def _training_tokens(model: PreTrainedModel, peft_config: "PeftConfig", tokens: Sequence[int]) -> "PeftConfig":
    """A copy of the config that trains these tokens' rows, in whichever embedding it does not train whole."""
    if not hasattr(peft_config, "trainable_token_indices"):
        raise InputError(f"chat_template_path brings new tokens, which {peft_config.peft_type} cannot train. Use LoRA.")
    names = {module: name for name, module in model.named_modules()}
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    config, given = copy.copy(peft_config), peft_config.trainable_token_indices or {}
    indices = dict(given) if isinstance(given, dict) else {names[inputs]: given}
    for layer in [inputs] if outputs is None or outputs.weight is inputs.weight else [inputs, outputs]:
        if not names[layer].endswith(tuple(config.modules_to_save or ())):
            name = next((name for name in indices if names[layer].endswith(name)), names[layer])
            indices[name] = sorted({*indices.get(name, ()), *tokens})
    config.trainable_token_indices = indices or None
    logger.info(f"The adapter also trains the embeddings of {count(len(tokens), 'new token')}.")
    return config


def _load_adapter(name: str, options: LoadOptions, task: Task) -> PreTrainedModel:
    import peft

    hub_options = _select(options, *_HUB_OPTIONS)
    config = peft.PeftConfig.from_pretrained(name, **hub_options)
    peft_class = getattr(peft, f"PeftModelFor{task}")
    if config.task_type and peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING[config.task_type] is not peft_class:
        raise InputError(f"{name} is a {config.task_type} adapter, and a {task} model is needed. Merge it first.")
    base = _load_base(name, config, options, task)
    _require_base_weights(base, config)
    adapter_options = _select(options, *_ADAPTER_OPTIONS, "ignore_mismatched_sizes")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Found missing adapter keys")
        try:
            return peft_class.from_pretrained(base, name, **{"is_trainable": True, **hub_options, **adapter_options})
        except UserWarning as warning:
            raise InputError(f"{name} does not fit {type(base).__name__}. {warning!s:.200}") from None


def _load_base(adapter_name: str, config: "PeftConfig", options: LoadOptions, task: Task) -> PreTrainedModel:
    """The base of a saved adapter, in the class and with the vocabulary that the adapter was trained on."""
    name, base_options = config.base_model_name_or_path, _base_options(config, options)
    auto = auto_class(name, base_options, task)
    multimodal = auto is transformers.AutoModelForMultimodalLM
    if multimodal and _has_text_only_class(name, base_options) and _has_text_only_names(adapter_name, options):
        logger.warning(f"{adapter_name} adapts only the text-only class of {name}. Load it with AutoModelForCausalLM.")
        auto = transformers.AutoModelForCausalLM
    base = _from_pretrained(auto, name, base_options)
    if find_file(adapter_name, "tokenizer_config.json", options):
        num_tokens = len(load_saved_tokenizer(adapter_name, options))
        if num_tokens > vocab_size(base):
            base.resize_token_embeddings(num_tokens, mean_resizing=False)  # the adapter's file has the new rows
    return base


def _base_options(config: "PeftConfig", options: LoadOptions) -> dict[str, object]:
    shared = {key: value for key, value in options.items() if key not in (*_ADAPTER_OPTIONS, "subfolder")}
    return {**shared, "revision": config.revision}


def _is_plain_lora(config: "PeftConfig") -> bool:
    """Whether it starts at zero on a base of any dtype. DoRA, PiSSA and others compute their start in the base's."""
    starts_at_zero = getattr(config, "init_lora_weights", None) in (True, "gaussian")
    return config.peft_type == "LORA" and starts_at_zero and not config.use_dora


def _has_text_only_class(name: str, options: LoadOptions) -> bool:
    """Whether `AutoModelForCausalLM` loads this multimodal checkpoint as a class of its own."""
    model_type = _read_config(name, options)["model_type"]
    text_only_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    return text_only_class not in (None, MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES[model_type])


def _has_text_only_names(adapter_name: str, options: LoadOptions) -> bool:
    """An adapter names its weights by the class that it was trained on, and has no effect on another."""
    import peft

    weights = peft.load_peft_weights(adapter_name, "cpu", **_select(options, *_HUB_OPTIONS))
    return any(name.startswith("base_model.model.model.layers.") for name in weights)


def _require_base_weights(model: PreTrainedModel, peft_config: "PeftConfig") -> None:
    """PiSSA and the like make the adapter from the base's weights, of which a rank under FSDP2 reads only some."""
    init = getattr(peft_config, "init_lora_weights", True)
    if init not in (True, False, "gaussian", "orthogonal") and any(weight.is_meta for weight in model.parameters()):
        raise InputError(
            f"init_lora_weights={init!r} is refused with fsdp and a model's name: it needs all of the base's weights. "
            "Load the model yourself, and pass that."
        )


# After loading


def move_to_device(model: PreTrainedModel, device: torch.device) -> None:
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise InputError(f"The model's device_map spreads it over devices. {_ONE_DEVICE}")
    if any(weight.device != device for weight in model.parameters()):
        model.to(device)


def keep_4bit_layers_differentiable(model: PreTrainedModel) -> None:
    """On some CPUs, bitsandbytes repacks a layer in eval mode for a kernel that has no backward pass."""
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            vars(module)["support_avx512bf16_for_cpu"] = False
            module.state_dict()  # unpacks a layer that a script has run already


def add_stop_tokens(model: PreTrainedModel, *tokens: int | None) -> list[int]:
    """Add to the generation config's end tokens, so that the saved model stops at these too. Returns them all."""
    if not model.can_generate():
        return []
    eos = model.generation_config.eos_token_id
    existing = [eos] if isinstance(eos, int) else list(eos or ())
    stop_tokens = list(dict.fromkeys(token for token in (*existing, *tokens) if token is not None))
    if stop_tokens != existing:
        model.generation_config.eos_token_id = stop_tokens
    return stop_tokens
