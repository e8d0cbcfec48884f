"""Models and tokenizers, from names or objects, made ready to train."""

import functools
import json
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch.utils._pytree import tree_map_only
from transformers.models.auto import modeling_auto
from transformers.utils import cached_file

from abreast.errors import InputError
from abreast.log import logger
from abreast.model import processor
from abreast.model.share import Share

Task = Literal["CausalLM", "SequenceClassification"]

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")
_ADAPTER_OPTIONS = ("adapter_name", "is_trainable", "autocast_adapter_dtype")
_ONE_DEVICE = "A process uses one device: remove device_map, and start a process for each."


def load_model(model: Any, options: dict[str, Any], task: Task = "CausalLM") -> Any:
    """Load a model, or an adapter with its base, by name or path: in float32 unless `options` say otherwise."""
    if not isinstance(model, str | os.PathLike):
        if given := sorted(
            name for name, value in options.items() if name != "trust_remote_code" and value is not None
        ):
            raise InputError(
                f"model_init_kwargs and quantization_config ({', '.join(given)}) apply while a model is loaded, "
                "and this one is loaded already. Pass the model's name, or remove them."
            )
        return model
    name, options = os.fspath(model), {key: value for key, value in options.items() if value is not None}
    options["dtype"] = options.pop("torch_dtype", options.get("dtype", "float32"))
    if isinstance(options.get("device_map"), str) and options["device_map"] in ("auto", "balanced", "sequential"):
        raise InputError(f"device_map={options['device_map']!r} spreads a model over devices. {_ONE_DEVICE}")
    if find_file(name, "adapter_config.json", options):
        return _load_adapter(name, options, task)
    return _from_pretrained(auto_class(name, options, task), name, options)


def _from_pretrained(auto: Any, name: str, options: dict[str, Any]) -> Any:
    """Under FSDP2 the `device_map` is a `Share`."""
    if isinstance(share := options.get("device_map"), Share):
        return share.load(functools.partial(auto.from_pretrained, name), options)
    return auto.from_pretrained(name, **options)


def auto_class(name: str, options: dict[str, Any], task: Task) -> Any:
    """The `AutoModelFor...` that loads all of a checkpoint.

    `AutoModelForCausalLM` does not know most multimodal checkpoints, and of the others it keeps only the text decoder.
    """
    config = _saved_config(name, options)
    family, own_code = config.get("model_type"), config.get("auto_map", {}) if options.get("trust_remote_code") else {}
    for kind in (task, "ImageTextToText") if task == "CausalLM" else (task,):
        if f"AutoModelFor{kind}" in own_code:
            return getattr(transformers, f"AutoModelFor{kind}")
    multimodal = family in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES and not config.get("is_encoder_decoder")
    if task == "SequenceClassification":
        if multimodal and family not in modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
            raise InputError(
                f"{name} cannot be a reward model: transformers has no sequence classifier for {family}. "
                "Use a text-only checkpoint of that family."
            )
        return transformers.AutoModelForSequenceClassification
    text_only = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(family) in (config.get("architectures") or ())
    return transformers.AutoModelForMultimodalLM if multimodal and not text_only else transformers.AutoModelForCausalLM


def _saved_config(name: str, options: dict[str, Any]) -> dict[str, Any]:
    file = find_file(name, "config.json", options)
    return json.loads(Path(file).read_text(encoding="utf-8")) if file else {}


def _load_adapter(name: str, options: dict[str, Any], task: Task) -> Any:
    import peft

    where = _hub_options(options)
    config, wrapper = peft.PeftConfig.from_pretrained(name, **where), getattr(peft, f"PeftModelFor{task}")
    if config.task_type and peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING[config.task_type] is not wrapper:
        raise InputError(f"{name} is a {config.task_type} adapter, and a {task} model is needed. Merge it first.")
    base_name = config.base_model_name_or_path
    for_base = {key: value for key, value in options.items() if key not in (*_ADAPTER_OPTIONS, "subfolder")}
    for_base["revision"] = config.revision
    auto = auto_class(base_name, for_base, task)
    if auto is transformers.AutoModelForMultimodalLM and _adapts_text_only_class(name, where, base_name, for_base):
        logger.warning(f"{name} adapts only the text-only class of {base_name}. Load it with AutoModelForCausalLM.")
        auto = transformers.AutoModelForCausalLM
    base = _from_pretrained(auto, base_name, for_base)
    if find_file(name, "tokenizer_config.json", options):
        tokens = len(_saved_tokenizer(name, options))
        if tokens > vocabulary(base):
            base.resize_token_embeddings(tokens, mean_resizing=False)  # the adapter's file has the new rows
    _require_base_weights(base, config)
    own = {key: options[key] for key in (*_ADAPTER_OPTIONS, "ignore_mismatched_sizes") if key in options}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Found missing adapter keys")
        try:
            return wrapper.from_pretrained(base, name, **{"is_trainable": True, **where, **own})
        except UserWarning as missing:
            raise InputError(f"{name} does not fit {type(base).__name__}. {missing!s:.200}") from None


def _adapts_text_only_class(name: str, where: dict[str, Any], base_name: str, for_base: dict[str, Any]) -> bool:
    """An adapter names its weights by the class that it was trained on, and has no effect on the other."""
    import peft

    family = _saved_config(base_name, for_base)["model_type"]
    text_only = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(family)
    if text_only in (None, modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES[family]):
        return False
    return any(key.startswith("base_model.model.model.layers.") for key in peft.load_peft_weights(name, "cpu", **where))


def _hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in _HUB_OPTIONS if key in options}


def find_file(source: Any, name: str, options: dict[str, Any]) -> str | None:
    """A file of a saved model, on disk or on the hub."""
    return cached_file(
        os.fspath(source),
        name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **_hub_options(options),
    )


def load_tokenizer(given: Any, source: Any, model: Any, options: dict[str, Any]) -> Any:
    """The tokenizer that was given, or the one saved with the model. `source` is what the model was loaded from."""
    if given is None:
        # An adapter's folder may have a tokenizer of its own, while the model's name is its base's.
        own = isinstance(source, str | os.PathLike) and find_file(source, "tokenizer_config.json", options)
        if not (name := os.fspath(source) if own else model.config.name_or_path):
            raise InputError("The model was not loaded by name, so its tokenizer is unknown. Pass processing_class.")
        given = _saved_tokenizer(name, options)
    tokenizer = getattr(given, "tokenizer", given) if isinstance(given, transformers.ProcessorMixin) else given
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise InputError(f"processing_class is a {type(given).__name__}. Pass a transformers tokenizer.")
    if tokenizer is not given:
        processor.keep_given(tokenizer, given)
    elif model.config.get_text_config() is not model.config:
        processor.keep(tokenizer, functools.partial(_processor_file, source, model, options))
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _saved_tokenizer(name: str, options: dict[str, Any]) -> Any:
    chosen = {key: options[key] for key in (*_HUB_OPTIONS, "trust_remote_code") if key in options}
    return transformers.AutoTokenizer.from_pretrained(name, **chosen)


def _processor_file(source: Any, model: Any, options: dict[str, Any], name: str) -> str | None:
    """In the folder that the model came from, or in its adapter's base's."""
    by_name = isinstance(source, str | os.PathLike)
    if by_name and ((file := find_file(source, name, options)) or not has_adapter(model)):
        return file
    with suppress(OSError, ValueError):  # a loaded model's name may be empty, or lead nowhere
        return find_file(model.config.name_or_path, name, {**options, "revision": None, "subfolder": ""})
    return None


def has_adapter(model: Any) -> bool:
    return hasattr(model, "get_base_model")


def saves_adapter(model: Any) -> bool:
    """Also where transformers, and not peft, has put the adapter on."""
    return has_adapter(model) or getattr(model, "_hf_peft_config_loaded", False)


def add_adapter(model: Any, peft_config: Any) -> Any:
    if peft_config is not None:
        if has_adapter(model):
            raise InputError("The model has an adapter already. Remove peft_config, or merge that adapter first.")
        import peft

        _require_base_weights(model, peft_config)
        model = peft.get_peft_model(model, peft_config)
    if has_adapter(model):
        config = model.active_peft_config
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise InputError(f"peft_config: this {type(config).__name__} adds or watches tokens. Use plain LoRA.")
    return model


def _require_base_weights(model: Any, peft_config: Any) -> None:
    """PiSSA and its kin make the adapter from the base's weights, of which a process under FSDP2 reads only some."""
    start = getattr(peft_config, "init_lora_weights", True)
    if start not in (True, False, "gaussian", "orthogonal") and any(weight.is_meta for weight in model.parameters()):
        raise InputError(
            f"init_lora_weights={start!r} is refused with fsdp and a model's name: it needs all of the base's weights. "
            "Load the model yourself, and pass that."
        )


def place(model: Any, device: torch.device) -> None:
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise InputError(f"The model's device_map spreads it over devices. {_ONE_DEVICE}")
    if any(weight.device != device for weight in model.parameters()):
        model.to(device)


def widen_trained_weights(model: Any) -> None:
    """Keep trained weights in float32: in 16 bits, an update under a 500th of a weight is rounded away."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    if not trained:
        raise InputError("The model has no weight with requires_grad. Load an adapter with is_trainable=True.")
    if narrow := next((weight.dtype for weight in trained if weight.element_size() < 4), None):
        logger.info(f"Trained weights are kept in float32, not {str(narrow).removeprefix('torch.')}.")
    widen(model, trained)


def widen(model: Any, chosen: list[torch.nn.Parameter]) -> None:
    """Turn weights to float32. Where others stay narrow, their modules convert, so the model still runs as it is."""
    was = {weight: weight.dtype for weight in chosen if weight.element_size() < 4}
    for weight in was:
        weight.data = weight.data.float()
    if any(weight.element_size() < 4 for weight in model.parameters()):
        for module in model.modules():
            if dtype := next((was[weight] for weight in module.parameters(recurse=False) if weight in was), None):
                module.register_forward_pre_hook(_converted_to_own)
                module.register_forward_hook(functools.partial(_converted, dtype))


def _converted_to_own(module: torch.nn.Module, inputs: Any) -> Any:
    """To the type of the module's widest weight. FSDP2 narrows them all while the module runs."""
    widest = max(module.parameters(recurse=False), key=torch.Tensor.element_size)
    return _converted(widest.dtype, module, inputs)


def _converted(dtype: torch.dtype, _: torch.nn.Module, *passing: Any) -> Any:
    """A module's inputs in a pre-hook, and its output in a hook."""
    return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, passing[-1])


def vocabulary(model: Any) -> int:
    return model.get_input_embeddings().weight.shape[0]


def context_limit(model: Any, wanted: int | None = None) -> int | None:
    """The most tokens, up to `wanted`, that the model takes. Rotary positions never end; a table of them does."""
    config = model.config.get_text_config()
    own = None if getattr(config, "rope_parameters", None) else getattr(config, "max_position_embeddings", None)
    return min((limit for limit in (own, wanted) if limit and limit > 0), default=None)


def stop_tokens(model: Any, *more: int | None) -> list[int]:
    """Add `more` to the tokens that end the model's replies, so that it stops there once saved. Returns them all."""
    if not model.can_generate():
        return []
    saved = model.generation_config.eos_token_id
    known = [saved] if isinstance(saved, int) else list(saved or ())
    tokens = list(dict.fromkeys(token for token in (*known, *more) if token is not None))
    if tokens != known:
        model.generation_config.eos_token_id = tokens
    return tokens


def has_dropout(model: Any) -> bool:
    """Whether training mode may draw random numbers, in a dropout module or by a rate that a layer holds."""
    for module in model.modules():
        rates = [rate for name, rate in vars(module).items() if any(word in name for word in ("drop", "jitter"))]
        if isinstance(module, torch.nn.Dropout):
            rates.append(module.p)
        if any(isinstance(rate, float) and rate > 0 for rate in rates):
            return True
    return False
