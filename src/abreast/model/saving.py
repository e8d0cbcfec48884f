"""Writing a model's weights to disk, in the files that `from_pretrained` and peft read."""

import functools
import itertools
import json
import re
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.core_model_loading import revert_weight_conversion

from abreast import folders
from abreast.errors import InputError
from abreast.log import logger
from abreast.model.dtypes import dithered
from abreast.model.introspection import find_blocks, has_adapter, saves_adapter
from abreast.model.origin import ORIGIN_FILE, write_origin
from abreast.model.streaming import is_streamed, loaded
from abreast.model.tokenizer import PROCESSOR_FILES, save_tokenizer

WriteTensors = Callable[[Path, Mapping[str, Tensor], Iterable[tuple[str, Tensor]]], None]

VALUE_HEAD_FILE = "v_head.safetensors"
TRAINED_FILE = "trained.safetensors"  # beside an adapter: all trained weights, by their names in memory
MAX_SHARD_BYTES = 50 * 10**9  # as in transformers

_NARROWING, _NARROW_DTYPES = "_abreast_narrowing", (torch.bfloat16, torch.float16)

# The names under which transformers, peft and abreast save a model. No other file is ever touched.
_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_FULL_WEIGHTS = re.compile(
    r"(model(-\d{5}-of-\d{5})?\.safetensors|pytorch_model(-\d{5}-of-\d{5})?\.bin)(\.index\.json)?"
)
_ADAPTER_FILES = (_ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    *PROCESSOR_FILES,
)


class _Narrowing(NamedTuple):
    """The dtypes that weights were loaded in, by name, and the one that the run computes in."""

    dtypes: Mapping[str, torch.dtype]
    computed: torch.dtype = torch.float32

    def apply(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Copies are in host memory, and tied weights stay tied."""
        copies: dict[object, Tensor] = {}

        def narrow(name: str, tensor: Tensor) -> Tensor:
            if (dtype := self.dtypes.get(name, tensor.dtype)) == tensor.dtype or tensor.is_meta:
                return tensor.to(dtype)
            place = tensor.data_ptr(), tensor.shape
            if place not in copies:
                # Autocast rounds to the nearest, so under it that is the model which was trained and evaluated.
                copies[place] = (tensor.to(dtype) if dtype == self.computed else dithered(tensor, dtype)).cpu()
            return copies[place]

        return {name: narrow(name, tensor) for name, tensor in tensors.items()}


def remember_loaded_dtypes(model: PreTrainedModel, computed: torch.dtype) -> None:
    """Call it before weights are widened to train. `save_model` writes them as narrow as they were loaded."""
    weights = model.named_parameters(remove_duplicate=False)
    dtypes = {name: weight.dtype for name, weight in weights if weight.dtype in _NARROW_DTYPES}
    vars(model)[_NARROWING] = vars(model).get(_NARROWING, _Narrowing(dtypes))._replace(computed=computed)


def save_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    folder: Path,
    advance: Callable[[], None] = lambda: None,
) -> None:
    """Make the folder hold this model, or its adapter, in place of any other. See `folders.publish`."""
    backups: list[Path] = []

    def fill(staging: Path) -> None:
        if has_adapter(model) and (folder / "README.md").is_file():
            shutil.copyfile(folder / "README.md", staging / "README.md")  # peft adds to the one that it finds
        write_model(model, tokenizer, staging)

    def replaces(staging: Path) -> folders.Replaced:
        stale = _stale_files(folder, staging)
        # Weights that are merely cut into other shards are overwritten. Any other loss might be regretted.
        only_resharded = (staging / _CONFIG).exists() and all(map(_FULL_WEIGHTS.fullmatch, stale))
        if stale and not only_resharded:
            candidates = (folder / f"earlier-model-{number}" for number in itertools.count(1))
            backups.append(next(path for path in candidates if not path.exists()))
        return folders.Replaced(stale, *backups)

    staging, markers = folder / ".unfinished-save", (_CONFIG, _ADAPTER_CONFIG)
    folders.publish(folder, fill, staging=staging, markers=markers, replaces=replaces, advance=advance)
    if backups:
        logger.warning(f"{folder} held a model with other files than this one's. It is now in {backups[0]}.")


def write_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    folder: Path,
    *,
    restorable: bool = False,
    write_tensors: WriteTensors | None = None,
) -> None:
    """Fill an empty folder. With `restorable`, weights keep their names in memory, as `restore_weights` needs.

    `write_tensors` takes the place of `write_safetensors` for the files of a full model's weights.
    """
    trained = {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}
    _require_finite(trained.items())
    _fix_generation_config(model)
    state_dict = model.state_dict()
    # A file of its own, so that the rest loads as a plain model or adapter.
    value_head = {name: state_dict.pop(name) for name in list(state_dict) if name.startswith("v_head.")}
    narrowing = (not restorable and not saves_adapter(model) and vars(model).get(_NARROWING)) or _Narrowing({})
    if has_adapter(model):
        model.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)  # it has the stop tokens, and peft leaves it out
    elif (write_tensors or is_streamed(model)) and not saves_adapter(model):
        _write_streamed(model, folder, narrowing, write_tensors or write_safetensors, restorable=restorable)
    else:
        model.save_pretrained(folder, state_dict=narrowing.apply(state_dict), save_original_format=not restorable)
    if narrowing.dtypes and (folder / _CONFIG).exists():  # transformers has written the dtype that the weights train in
        config = json.loads((folder / _CONFIG).read_bytes())
        config["dtype"] = str(statistics.mode(narrowing.dtypes.values())).removeprefix("torch.")
        (folder / _CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    write_origin(model, folder)
    if value_head:
        save_file(value_head, folder / VALUE_HEAD_FILE)
    if tokenizer is not None:
        save_tokenizer(tokenizer, folder)
    if not saves_adapter(model):
        return
    if restorable:
        save_file(trained, folder / TRAINED_FILE)
    elif missing := _missing_from_adapter(model, trained, folder):
        save_file(trained, folder / TRAINED_FILE)
        logger.warning(
            f"{missing[0]} is trained but is not part of the adapter, so peft will not load it. "
            f"It is saved beside the adapter, in {TRAINED_FILE}. To have it in the adapter, list it in modules_to_save."
        )


def first_not_finite(tensors: Iterable[tuple[str, Tensor]]) -> str | None:
    """The name of the first tensor that holds NaN or infinity."""
    return next((name for name, tensor in tensors if not tensor.is_meta and not tensor.isfinite().all()), None)


def _require_finite(weights: Iterable[tuple[str, Tensor]]) -> None:
    if name := first_not_finite(weights):
        raise InputError(
            f"The model is not saved, because its weight {name} is not finite. "
            "Lower learning_rate, and train again from the start or from an earlier checkpoint."
        )


def _fix_generation_config(model: PreTrainedModel) -> None:
    """transformers loads sampling settings that lack `do_sample`, but then refuses to save them."""
    try:
        if config := getattr(model, "generation_config", None):
            config.validate(strict=True)
    except ValueError:
        logger.warning("The model's generation config has sampling settings, so it is saved with do_sample=True.")
        model.generation_config.do_sample = True


def _missing_from_adapter(model: PreTrainedModel, trained: Iterable[str], folder: Path) -> list[str]:
    """Trained weights that the saved adapter lacks. Its file may hold some of the base's too, such as biases."""
    saved = {name for file in folder.rglob("adapter_model.safetensors") for name in tensor_names(file)}
    saved_modules = {*model.peft_config, "v_head"}
    return [
        name
        for name in trained
        if saved_modules.isdisjoint(name.split(".")) and saved.isdisjoint({name, f"base_model.model.{name}"})
    ]


def _stale_files(folder: Path, staging: Path) -> list[str]:
    """The files of an earlier model in `folder` that would be loaded with, or instead of, the one in `staging`."""
    adapter_configs = list(staging.rglob(_ADAPTER_CONFIG))
    if not (staging / _CONFIG).exists() and not adapter_configs:
        return []  # transformers writes a model on rank 0 only
    names = [*_ADAPTER_FILES, "generation_config.json", ORIGIN_FILE, VALUE_HEAD_FILE]
    if not (folder / "manifest.json").exists():  # a checkpoint needs it to resume
        names.append(TRAINED_FILE)
    bases = (_read_json_field(config, "base_model_name_or_path") for config in adapter_configs)
    # An adapter that is saved into its own base's folder is nothing without that base.
    if not any(base and Path(base).resolve() == folder.resolve() for base in bases):
        names += [path.name for path in folder.iterdir() if _FULL_WEIGHTS.fullmatch(path.name)]
        if _read_json_field(folder / _CONFIG, "model_type"):
            names.append(_CONFIG)
    if (staging / "tokenizer_config.json").exists():
        names += [path.relative_to(folder).as_posix() for pattern in _TOKENIZER_FILES for path in folder.glob(pattern)]
    return [name for name in names if (folder / name).is_file() and not (staging / name).exists()]


def _read_json_field(file: Path, key: str) -> str | None:
    """None unless the file is a JSON object that has the key."""
    with suppress(OSError, ValueError, AttributeError):
        return json.loads(file.read_bytes()).get(key)
    return None


# Models that do not fit in memory


def _write_streamed(
    model: PreTrainedModel, folder: Path, narrowing: _Narrowing, write: WriteTensors, *, restorable: bool
) -> None:
    """Write the files of `save_pretrained`, with one block in memory at a time."""
    model.save_pretrained(folder, state_dict={})
    (folder / "model.safetensors").unlink(missing_ok=True)
    blocks = set(find_blocks(model))
    block_prefixes = {module: f"{name}." for name, module in model.named_modules() if module in blocks}
    written_separately = (*block_prefixes.values(), "v_head.")

    def tensors_of(part: nn.Module) -> dict[str, Tensor]:
        """A block's tensors, or the model's that are in no block, by their names on disk."""
        first_names: dict[Tensor, str] = {}  # a tied weight is stored once
        for name, tensor in part.state_dict(prefix=block_prefixes.get(part, ""), keep_vars=True).items():
            if part in blocks or not name.startswith(written_separately):
                first_names.setdefault(tensor, name)
        tensors = narrowing.apply({name: tensor.detach() for tensor, name in first_names.items()})
        return tensors if restorable else revert_weight_conversion(model, tensors)

    def stream(parts: Iterable[nn.Module]) -> Iterator[tuple[str, Tensor]]:
        for part in parts:
            with loaded(part):
                _require_finite(part.named_parameters(block_prefixes.get(part, "").rstrip(".")))
                yield from tensors_of(part).items()

    placeholders = {part: tensors_of(part) for part in (model, *block_prefixes)}  # a block's are on the meta device
    shards: dict[int, list[nn.Module]] = {}
    total_bytes = 0
    for part, tensors in placeholders.items():
        total_bytes += sum(tensor.nbytes for tensor in tensors.values())
        shards.setdefault(total_bytes // MAX_SHARD_BYTES, []).append(part)

    weight_map: dict[str, str] = {}
    for number, parts in enumerate(shards.values(), 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else "model.safetensors"
        shapes = {name: tensor for part in parts for name, tensor in placeholders[part].items()}
        write(folder / file, shapes, stream(parts))
        weight_map |= dict.fromkeys(shapes, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def write_safetensors(path: Path, shapes: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write tensors one at a time, in any order. safetensors' own writer needs them all in memory at once.

    `shapes` has a tensor of the same shape and dtype for each, whose values are not read.
    """
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offsets: dict[str, int] = {}
    end = 0
    # The widest dtypes first, so that each tensor is aligned when the file is mapped.
    for name, tensor in sorted(shapes.items(), key=lambda item: -item[1].element_size()):
        start = offsets[name] = end
        end += tensor.numel() * tensor.element_size()
        header[name] = {"dtype": _dtype_name(tensor.dtype), "shape": list(tensor.shape), "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        data_start = file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name, tensor in tensors:
            assert (tensor.shape, tensor.dtype) == (shapes[name].shape, shapes[name].dtype), name
            file.seek(data_start + offsets.pop(name))
            # Not `view(-1)`: below two elements it keeps any stride, and only stride 1 can be viewed as bytes.
            flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
            file.write(flat.view(torch.uint8).numpy().data)
    assert not offsets, offsets


def tensor_names(file: Path) -> list[str]:
    with safe_open(file, "pt") as tensors:
        return tensors.keys()


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    ((_, entry),) = safetensors.deserialize(safetensors.torch.save({"": torch.zeros(1, dtype=dtype)}))
    return entry["dtype"]


class SpillFile:
    """Tensors by name, in an unlinked temporary file. It goes with the process, even one that is killed."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._spans: dict[str, tuple[int, int]] = {}

    def put(self, name: str, tensor: Tensor) -> None:
        start = self._file.seek(0, 2)
        self._spans[name] = start, self._file.write(safetensors.torch.save({name: tensor.contiguous()}))
        self._file.flush()

    def get(self, name: str) -> Tensor:
        start, length = self._spans[name]
        self._file.seek(start)
        return safetensors.torch.load(self._file.read(length))[name]

    def close(self) -> None:
        self._file.close()
