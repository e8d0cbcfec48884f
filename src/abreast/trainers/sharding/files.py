"""A setting that is a dict, a JSON object, or the path of a file that holds one."""

import copy
import json
import os
from pathlib import Path
from typing import Any

from abreast.errors import InputError


def read(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, str | os.PathLike):
        inline = str(value).lstrip().startswith("{")
        try:
            # From bytes, JSON finds the encoding and any BOM by itself.
            value = json.loads(str(value) if inline else Path(value).read_bytes())
        except OSError as error:
            raise InputError(f"{name}: cannot read {value}: {error.strerror}. Give a JSON file, or a dict.") from None
        except ValueError as error:
            raise InputError(f"{name}: {'the text' if inline else value} is not JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InputError(f"{name}={value!r} is refused. Use a dict, or the path of a JSON file.")
    return copy.deepcopy(value)


def switched_on(value: Any) -> bool:
    return str(value).lower() in ("1", "true", "yes")
