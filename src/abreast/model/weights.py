"""A model's weights on disk, in the files that `from_pretrained` and peft read."""

import itertools
import json
import re
import shutil
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

from abreast import folders
from abreast.errors import InputError
from abreast.log import logger
from abreast.model import blocks, processor, shell, tensor_files, text_only
from abreast.model.loading import has_adapter, saves_adapter

VALUE_HEAD = "v_head.safetensors"
TRAINED = "trained.safetensors"
_SHARD_BYTES = 50 * 10**9  # as in transformers
# Random at each start, and without effect on what the model computes then.
_IDLE = ("lora_A", "lora_embedding_B", "original_module", "v_head")

# The names under which transformers, peft and abreast save a model. No other file is ever touched.
_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_SHARD = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors")
_WHOLE = re.compile(r"(model(-\d{5}-of-\d{5})?\.safetensors|pytorch_model(-\d{5}-of-\d{5})?\.bin)(\.index\.json)?")
_BESIDE = (_ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin", "generation_config.json", VALUE_HEAD)
_TOKENIZER = (
    "tokenizer.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    *processor.FILES,
)


def save(model: Any, tokenizer: Any, folder: Path, advance: Callable[[], None] = lambda: None) -> None:
    """Make the folder hold this model, or its adapter, in place of any other. See `folders.publish`."""
    shelves = (folder / f"earlier-model-{number}" for number in itertools.count(1))
    kept: list[Path] = []

    def fill(staging: Path) -> None:
        if has_adapter(model) and (folder / "README.md").is_file():
            shutil.copyfile(folder / "README.md", staging / "README.md")  # peft adds to the one that it finds
        write(model, tokenizer, staging)

    def replaces(new: Path) -> folders.Replaced:
        stale = _stale(folder, new)
        # Weights that are merely cut into other shards are overwritten. Any other loss might be regretted.
        overwritten = _WHOLE.fullmatch if (new / _CONFIG).exists() else lambda _: None
        if not all(map(overwritten, stale)):
            kept.append(next(shelf for shelf in shelves if not shelf.exists()))
        return folders.Replaced(stale, *kept)

    staging, markers = folder / ".unfinished-save", (_CONFIG, _ADAPTER_CONFIG)
    folders.publish(folder, fill, staging=staging, markers=markers, replaces=replaces, advance=advance)
    if kept:
        logger.warning(f"{folder} held a model with other files than this one's. It is now in {kept[0]}.")


def write(model: Any, tokenizer: Any, folder: Path, *, restorable: bool = False) -> None:
    """Fill an empty folder. With `restorable`, trained weights are stored by their names in memory, for `restore`."""
    trained = {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}
    _require_finite(trained.items())
    _mend_generation_config(model)
    tensors = model.state_dict()
    # A file of its own, so that the rest loads as a plain model or adapter.
    value_head = {name: tensors.pop(name) for name in list(tensors) if name.startswith("v_head.")}
    if shell.is_streamed(model) and not saves_adapter(model):
        _write_streamed(model, folder, restorable=restorable)
    else:
        options = {} if has_adapter(model) else {"save_original_format": not restorable, "state_dict": tensors}
        model.save_pretrained(folder, **options)
    if has_adapter(model) and model.can_generate():
        model.generation_config.save_pretrained(folder)  # it has the stop tokens, and peft leaves it out
    if value_head:
        save_file(value_head, folder / VALUE_HEAD)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
        processor.save(tokenizer, folder)
    if saves_adapter(model):
        outside = [] if restorable else _outside_the_adapter(model, trained, folder)
        if restorable or outside:
            save_file(trained, folder / TRAINED)
        if outside:
            logger.warning(
                f"{outside[0]} is trained but is not part of the adapter, so peft will not load it. "
                f"It is saved beside the adapter, in {TRAINED}. To have it in the adapter, list it in modules_to_save."
            )


def _write_streamed(model: Any, folder: Path, *, restorable: bool) -> None:
    """The files of `save_pretrained`, a block at a time."""
    model.save_pretrained(folder, state_dict={})
    (folder / "model.safetensors").unlink(missing_ok=True)
    all_blocks = set(blocks.of(model))
    inner = {module: f"{name}." for name, module in model.named_modules() if module in all_blocks}
    skipped = (*inner.values(), "v_head.")

    def part(module: Any) -> dict[str, torch.Tensor]:
        """A block's tensors, or the model's that are in no block, by their names on disk."""
        first_names: dict[torch.Tensor, str] = {}  # a tied weight is stored once
        for name, tensor in module.state_dict(prefix=inner.get(module, ""), keep_vars=True).items():
            if module in inner or not name.startswith(skipped):
                first_names.setdefault(tensor, name)
        tensors = {name: tensor.detach() for tensor, name in first_names.items()}
        return tensors if restorable else revert_weight_conversion(model, tensors)

    def values(modules: Iterable[Any]) -> Iterator[tuple[str, torch.Tensor]]:
        for module in modules:
            with shell.loaded(module):
                _require_finite(module.named_parameters(inner.get(module, "").rstrip(".")))
                yield from part(module).items()

    shapes = {module: part(module) for module in (model, *inner)}
    sizes = [sum(tensor.nbytes for tensor in tensors.values()) for tensors in shapes.values()]
    numbers = {module: end // _SHARD_BYTES for module, end in zip(shapes, itertools.accumulate(sizes), strict=True)}
    files = [list(modules) for _, modules in itertools.groupby(numbers, numbers.get)]
    index: dict[str, str] = {}
    for number, modules in enumerate(files, 1):
        file = f"model-{number:05d}-of-{len(files):05d}.safetensors" if len(files) > 1 else "model.safetensors"
        held = {name: tensor for module in modules for name, tensor in shapes[module].items()}
        tensor_files.write(folder / file, held, values(modules))
        index |= dict.fromkeys(held, file)
    if len(files) > 1:
        listing = {"metadata": {"total_size": sum(sizes)}, "weight_map": index}
        (folder / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2))


def _require_finite(weights: Iterable[tuple[str, torch.Tensor]]) -> None:
    if name := first_not_finite(weights):
        raise InputError(
            f"The model is not saved, because its weight {name} is not finite. "
            "Lower learning_rate, and train again from the start or from an earlier checkpoint."
        )


def first_not_finite(tensors: Iterable[tuple[str, torch.Tensor]]) -> str | None:
    """The name of the first tensor that holds NaN or infinity."""
    return next((name for name, tensor in tensors if not tensor.is_meta and not tensor.isfinite().all()), None)


@torch.no_grad()
def restore(
    model: Any, folder: Path, files: Collection[str], fit: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
) -> None:
    """Copy saved weights into the model's own tensors, which the optimizer holds.

    `files` are the names in the folder that may be read. `fit` cuts out a rank's part of a weight.
    """
    tensors, filled = model.state_dict(keep_vars=True), set()
    whole = [folder / name for name in files if _SHARD.fullmatch(name) or name == VALUE_HEAD]
    stored = {file: _names_in(file) for file in ([folder / TRAINED] if TRAINED in files else whole)}
    renamed = text_only.renaming(model, [name for names in stored.values() for name in names])
    for file, names in stored.items():
        for name in names:
            # Mapped anew for each, so that the pages of those that have been read do not stay in this process.
            with safe_open(file, "pt") as opened:
                own, tensor = tensors.get(renamed.get(name, name)), opened.get_tensor(name)
            if own is None or own.shape != tensor.shape:
                raise InputError(
                    f"{file} holds {name} {list(tensor.shape)}, which this model lacks. Use the same model."
                )
            own.copy_(fit(own, tensor))
            filled.add(own)
    needed = set(renamed.values() or tensors)  # text never changes a tower, which the text-only class lacks
    for name, weight in model.named_parameters():
        if weight.requires_grad and weight not in filled and name in needed:
            raise InputError(f"{folder} lacks the weight {name}. Use the same model.")


def _names_in(file: Path) -> list[str]:
    with safe_open(file, "pt") as opened:
        return opened.keys()


class Fingerprint(NamedTuple):
    """Tells one model's weights from another's. `text_only` covers those that the text-only class has."""

    whole: str
    text_only: str


def fingerprint(model: Any, weights: Iterable[tuple[str, torch.Tensor]]) -> Fingerprint:
    """From a sample of each of the model's named `weights`."""
    text, whole, of_text = set(text_only.names(model).values()), 0, 0
    for name, weight in weights:
        if not set(name.split(".")) & set(_IDLE):
            flat = weight.detach().flatten()
            sample = flat[:: len(flat) // 251 + 1].float().cpu().numpy().tobytes()
            whole = zlib.crc32(sample, whole)
            of_text = zlib.crc32(sample, of_text) if name in text or not text else of_text
    return Fingerprint(f"{whole:08x}", f"{of_text:08x}")


def _stale(folder: Path, new: Path) -> list[str]:
    """The files of an earlier model in `folder` that would be loaded with, or instead of, the one in `new`."""
    if not (new / _CONFIG).exists() and not any(new.rglob(_ADAPTER_CONFIG)):
        return []  # transformers writes a model on rank 0 only
    names = [*_BESIDE]
    if not (folder / "manifest.json").exists():  # a checkpoint needs it to resume
        names.append(TRAINED)
    bases = (_setting(config, "base_model_name_or_path") for config in new.rglob(_ADAPTER_CONFIG))
    # An adapter that is saved into its own base's folder is nothing without that base.
    if not any(base and Path(base).resolve() == folder.resolve() for base in bases):
        names += [path.name for path in folder.iterdir() if _WHOLE.fullmatch(path.name)]
        names += [_CONFIG] if _setting(folder / _CONFIG, "model_type") else []
    if (new / "tokenizer_config.json").exists():
        names += [path.relative_to(folder).as_posix() for pattern in _TOKENIZER for path in folder.glob(pattern)]
    return [name for name in names if (folder / name).is_file() and not (new / name).exists()]


def _setting(file: Path, name: str) -> Any:
    """None unless the file is a JSON object that has it."""
    with suppress(OSError, ValueError, AttributeError):
        return json.loads(file.read_bytes()).get(name)
    return None


def _outside_the_adapter(model: Any, trained: Iterable[str], folder: Path) -> list[str]:
    """Trained weights that the saved adapter lacks. Its file may hold some of the base's too, such as biases."""
    saved = {name for file in folder.rglob("adapter_model.safetensors") for name in _names_in(file)}
    own = {*model.peft_config, "v_head"}
    return [
        name for name in trained if not own & set(name.split(".")) and not {name, f"base_model.model.{name}"} & saved
    ]


def _mend_generation_config(model: Any) -> None:
    """transformers loads sampling settings that lack `do_sample`, but then refuses to save them."""
    try:
        if config := getattr(model, "generation_config", None):
            config.validate(strict=True)
    except ValueError:
        logger.warning("The model's generation config has sampling settings, so it is saved with do_sample=True.")
        model.generation_config.do_sample = True
