"""What a saved model was trained from, which neither its config nor an adapter's says."""

import json
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedModel

from abreast.errors import InputError

ORIGIN_FILE = "abreast.json"
FORMAT = 1


class Origin(NamedTuple):
    """The name by which the model was loaded for training, and how bitsandbytes quantised it, if it did."""

    base_model: str | None = None
    quantization_config: dict[str, object] | None = None


def write_origin(model: PreTrainedModel, folder: Path) -> None:
    quantization = model.config.to_dict().get("quantization_config") or {}
    is_bitsandbytes = quantization.get("quant_method") == "bitsandbytes"
    origin = Origin(model.config.name_or_path or None, quantization if is_bitsandbytes else None)
    if any(origin):
        (folder / ORIGIN_FILE).write_text(json.dumps({"format": FORMAT, **origin._asdict()}, indent=1))


def read_origin(file: Path) -> Origin:
    try:
        content = json.loads(file.read_bytes())
    except ValueError:
        content = None
    match content:
        case {"format": int(version)} if version > FORMAT:
            raise InputError(f"{file} has format {version}, and this abreast reads {FORMAT}. Upgrade it.")
        case {"base_model": str() | None as name, "quantization_config": dict() | None as quantization}:
            return Origin(name, quantization)
    raise InputError(f"{file} is damaged. Restore it, or remove it.")
