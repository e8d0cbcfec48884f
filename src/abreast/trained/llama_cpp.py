"""Finding and running llama.cpp's programs: its converter, its quantiser, and its server for the check."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import httpx2
import torch
from torch import Tensor

from abreast.data.fields import Messages
from abreast.errors import InputError, suggest
from abreast.log import logger
from abreast.trained.saved import Name

_CONVERTER, _QUANTIZER, _SERVER = "convert_hf_to_gguf.py", "llama-quantize", "llama-server"
_OUTPUT_TYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
_TIMEOUT = 600  # seconds for the server to load a model, or to answer
_NUM_LIKELIEST = 32
_CONTEXT = 2048


@dataclass(frozen=True)
class LlamaCpp:
    """The paths of its programs, by name."""

    programs: dict[str, str]

    @classmethod
    def find(cls, clone: Name | None, *, quantize: str | None, check: bool) -> Self:
        """Look in the clone and its build folder, and then on the PATH, for all that an export will need."""
        clone = clone or os.environ.get("LLAMA_CPP")
        folders = [Path(clone).expanduser() / part for part in ("", "build/bin", "bin")] if clone else []
        path = os.pathsep.join([*map(str, folders), os.environ.get("PATH", "")])
        if clone and not folders[0].is_dir():
            raise InputError(f"llama_cpp: there is no folder {clone}. Give a clone of llama.cpp.")
        # In a clone, the script need not be executable.
        if not (converter := shutil.which(_CONVERTER, os.R_OK, path)):
            raise InputError(
                f"GGUF needs llama.cpp's {_CONVERTER}, which is missing. "
                "Run git clone https://github.com/ggml-org/llama.cpp, and give that folder as llama_cpp."
            )
        programs = {_CONVERTER: converter}
        for name in [_QUANTIZER] * bool(quantize) + [_SERVER] * check:
            if not (program := shutil.which(name, path=path)):
                alternative = "set check to false" if name == _SERVER else "remove quantize"
                raise InputError(
                    f"{name} is missing. Build llama.cpp or put its programs on the PATH, or {alternative}."
                )
            programs[name] = program
        if quantize:
            _require_quantization_type(programs[_QUANTIZER], quantize)
        return cls(programs)

    def convert(self, folder: Path, file: Path, dtype: torch.dtype, name: str) -> None:
        logger.info(f"Converting with {self.programs[_CONVERTER]}.")
        options = [f"--outfile={file}", f"--outtype={_OUTPUT_TYPES[dtype]}", f"--model-name={name}"]
        _run(_CONVERTER, [sys.executable, self.programs[_CONVERTER], str(folder.absolute()), *options])

    def quantize(self, file: Path, quantization_type: str) -> None:
        """In place."""
        logger.info(f"Quantising to {quantization_type}.")
        output = file.with_suffix(".quantized").absolute()
        _run(_QUANTIZER, [self.programs[_QUANTIZER], str(file.absolute()), str(output), quantization_type])
        output.replace(file)

    @contextmanager
    def serve(self, file: Path) -> Iterator["Server"]:
        """Run the file on the CPU, in a server that listens only on a private socket."""
        with tempfile.TemporaryDirectory() as scratch:
            socket, log_file = f"{scratch}/llama.sock", Path(scratch, "log")
            options = {"--model": file.absolute(), "--host": socket, "--ctx-size": _CONTEXT, "--parallel": 1}
            options |= {"--gpu-layers": 0, "--threads": torch.get_num_threads()}
            command = [self.programs[_SERVER], "--jinja", *(str(word) for pair in options.items() for word in pair)]
            client = httpx2.Client(
                transport=httpx2.HTTPTransport(uds=socket), base_url="http://localhost", timeout=_TIMEOUT
            )
            with (
                client,
                log_file.open("wb") as log,
                subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
            ):
                try:
                    _wait_until_loaded(client, process)
                    yield Server(client)
                except httpx2.HTTPError:
                    raise _failure(_SERVER, log_file.read_text(errors="replace")) from None
                finally:
                    process.kill()


@dataclass(frozen=True)
class Server:
    client: httpx2.Client

    def tokenize(self, prompt: str | Messages) -> list[int]:
        """The tokens that the server would continue. Messages go through the template in the file."""
        text = prompt if isinstance(prompt, str) else self._post("/apply-template", messages=prompt)["prompt"]
        return self._post("/tokenize", content=text, add_special=True)["tokens"]

    def predict(self, tokens: list[int]) -> tuple[Tensor, Tensor]:
        """After each token but the last, the likeliest next ones and their log-probs. Both are [token, rank]."""
        # The server withholds a token that is part of a character, so it is made to write a letter.
        bias = [[self._post("/tokenize", content="a")["tokens"][-1], 1000]]
        settings = {"n_predict": 1, "n_probs": _NUM_LIKELIEST, "logit_bias": bias, "cache_prompt": True}
        replies = [self._post("/completion", prompt=tokens[:end], **settings) for end in range(1, len(tokens))]
        rows = [reply["completion_probabilities"][0]["top_logprobs"] for reply in replies]
        return (
            torch.tensor([[entry["id"] for entry in row] for row in rows]),
            torch.tensor([[entry["logprob"] for entry in row] for row in rows], dtype=torch.float64),
        )

    def _post(self, path: str, **body: object) -> dict[str, Any]:
        return self.client.post(path, json=body).raise_for_status().json()


def _wait_until_loaded(client: httpx2.Client, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _TIMEOUT
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx2.TransportError):
            if client.get("/health").is_success:
                return
        time.sleep(0.1)
    client.get("/health").raise_for_status()


def _require_quantization_type(quantizer: str, name: str) -> None:
    usage = subprocess.run([quantizer, "--help"], capture_output=True, text=True, errors="replace").stdout
    types = [match.lower() for match in re.findall(r"^ *\d+ +or +(\w+)", usage, re.MULTILINE)]
    if types and name.lower() not in types:
        hint = suggest(name.lower(), types, f"It has {', '.join(types)}.")
        raise InputError(f"{_QUANTIZER} has no type {name!r}.{hint}")


def _run(name: str, command: list[str]) -> None:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if result.returncode:
        raise _failure(name, result.stdout)


def _failure(name: str, output: str) -> InputError:
    lines = output.strip().splitlines() or ["it printed nothing"]
    errors = [line for line in lines if re.search(r"Error\b|ERROR|error\b.*:|failed.*:", line)]
    reason = (errors or lines)[-1].strip()
    remedy = "A newer llama.cpp may know this model."
    if "No module named" in reason:
        remedy = 'Install the extra: pip install ".[gguf]" in a clone of abreast.'
    return InputError(f"llama.cpp's {name} failed: {reason:.300}. {remedy}")
