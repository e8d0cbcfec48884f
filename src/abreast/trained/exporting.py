"""Exporting a trained model as a plain folder or a GGUF file, and checking that it still predicts the same."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from abreast.data.fields import Messages
from abreast.data.tokenizer import Encoder
from abreast.errors import InputError
from abreast.log import logger
from abreast.model import loading
from abreast.model.introspection import base_model, context_limit, has_adapter
from abreast.model.loading import LoadOptions
from abreast.model.saving import write_model
from abreast.model.tokenizer import load_tokenizer
from abreast.trained.llama_cpp import LlamaCpp
from abreast.trained.merging import merged_model
from abreast.trained.ollama import format_modelfile
from abreast.trained.output import new_folder, require_unused
from abreast.trained.saved import Name, SavedModel

GGUF_FILE = "model.gguf"
_SENTENCEPIECE_FILE = "tokenizer.model"  # the converter needs it for some families, and transformers does not save it
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# In nats a token.
_FLOAT32_TOLERANCE, _TOLERANCE, _LOSSY_QUANTIZATION = 1e-5, 0.01, 0.1
_CONVERSATION: Messages = [
    {"role": "user", "content": "Which river runs through Cairo?"},
    {"role": "assistant", "content": "The Nile, which is about 6,650 km long and ends in the Mediterranean."},
    {"role": "user", "content": "Write 17 * 3 as a line of Python, and tell me the result."},
]


@dataclass(frozen=True)
class Export:
    """`path` is the folder or the GGUF file.

    `kl` is the mean KL divergence of its predictions from the trained model's, in nats a token. None if unchecked.
    """

    path: Path
    kl: float | None


def export(
    run: Name,
    output_dir: Name,
    *,
    format: str = "safetensors",
    dtype: str | None = None,
    quantize: str | None = None,
    llama_cpp: Name | None = None,
    check: bool = True,
    model_init_kwargs: LoadOptions | None = None,
) -> Export:
    """Write the model, with any adapter merged, to a new folder. Nothing is left there unless it passes the check.

    Args:
        format: "safetensors" for transformers and vLLM, or "gguf" for llama.cpp, with a Modelfile for Ollama.
        dtype: "bfloat16", "float16" or "float32". By default that in which the model, or an adapter's base, is stored.
        quantize: A type of llama-quantize's for the GGUF file, such as "q8_0" or "q4_k_m".
        llama_cpp: A clone of llama.cpp. By default the variable LLAMA_CPP, or the programs on the PATH.
        check: Whether to run the result, and compare its predictions with the trained model's.
        model_init_kwargs: For `from_pretrained`, such as the `quantization_config` of another library's QLoRA adapter.
    """
    if format not in ("safetensors", "gguf"):
        raise InputError(f"format={format!r} is refused. Use safetensors or gguf.")
    if dtype not in (None, "auto", *_DTYPES):
        raise InputError(f"dtype={dtype!r} is refused. Use one of {', '.join(_DTYPES)}.")
    if format != "gguf" and (quantize or llama_cpp):
        raise InputError("quantize and llama_cpp are for the format gguf. Ask for that, or remove them.")
    folder = Path(output_dir)
    require_unused(folder)
    saved = SavedModel.find(run, model_init_kwargs)
    tools = None
    if format == "gguf":
        saved.require_language_model()
        tools = LlamaCpp.find(llama_cpp, quantize=quantize, check=check)

    logger.info(f"Exporting {saved.name}.")
    # In their own dtype, weights stay mapped from their files. But peft would round whole modules that were trained.
    exact = dtype == "float32" and saved.is_adapter
    trained = saved.load(dtype=loading.stored_dtype(saved.name, saved.options) if exact else "auto", device_map="cpu")
    tokenizer = load_tokenizer(saved.load_tokenizer(), saved.name, trained, saved.options)
    job = _Job(saved, trained, tokenizer, _DTYPES.get(dtype or "auto", base_model(trained).dtype), check)
    with new_folder(folder, markers=("config.json", GGUF_FILE)) as scratch:
        kl = job.write_gguf(scratch, tools, quantize) if tools else job.write_safetensors(scratch)
    return Export(folder / GGUF_FILE if tools else folder, kl)


class _Job(NamedTuple):
    """One export. Its methods that write return the result's KL divergence from the trained model, if it is checked."""

    saved: SavedModel
    trained: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    dtype: torch.dtype
    check: bool

    def write_safetensors(self, folder: Path) -> float | None:
        self._write_merged(folder)
        if not self.check:
            return None
        options = {"trust_remote_code": self.saved.options.get("trust_remote_code"), "dtype": "auto"}
        exported = SavedModel.find(folder, options)
        tokens = self._probe_tokens(self.tokenizer)
        if self._probe_tokens(exported.load_tokenizer()) != tokens:
            raise _check_failed("its tokenizer gives other tokens than the trained one")
        expected = self._predict(self.trained, tokens)
        kl = _kl(expected, self._predict(exported.load(), tokens))
        is_exact = self.dtype == torch.float32 and not getattr(base_model(self.trained), "is_quantized", False)
        _require_within(kl, _FLOAT32_TOLERANCE if is_exact else _TOLERANCE)
        if has_adapter(self.trained) and self.dtype != torch.float32:
            with self.trained.disable_adapter():
                effect = _kl(expected, self._predict(self.trained, tokens))
            if kl > effect / 4:
                logger.warning(
                    f"Rounding to 16 bits changes the predictions by {kl:.1e} nats a token, and the adapter by only "
                    f"{effect:.1e}. To keep all of its effect, export with the dtype float32."
                )
        return kl

    def write_gguf(self, folder: Path, tools: LlamaCpp, quantize: str | None) -> float | None:
        tokenizer, file, merged = self.tokenizer, folder / GGUF_FILE, folder / "merged"
        turn_ends = Encoder(tokenizer).stop_tokens()
        stop_tokens = loading.add_stop_tokens(self.trained, tokenizer.eos_token_id, *turn_ends)
        if turn_ends and tokenizer.eos_token_id not in turn_ends and "eos_token" not in tokenizer.get_chat_template():
            # llama.cpp stops at the file's one EOS token, and at others only if it knows them by name.
            tokenizer.eos_token = tokenizer.convert_ids_to_tokens(turn_ends[0])
        merged.mkdir()
        self._write_merged(merged)
        if vocabulary := self.saved.find_in_lineage(_SENTENCEPIECE_FILE):
            shutil.copyfile(vocabulary, merged / _SENTENCEPIECE_FILE)
        tools.convert(merged, file, self.dtype, name=Path(self.saved.name).resolve().name)
        shutil.rmtree(merged)
        (folder / "Modelfile").write_text(format_modelfile(GGUF_FILE, tokenizer, stop_tokens), encoding="utf-8")

        kl = self._measure_gguf(file, tools)
        if kl is not None:
            _require_within(kl, _TOLERANCE)
        if quantize:
            tools.quantize(file, quantize)
            kl = self._measure_gguf(file, tools)
            if kl is not None and not kl <= _LOSSY_QUANTIZATION:
                logger.warning(f"{quantize} changes the predictions by {kl:.2f} nats a token. q8_0 changes them least.")
        return kl

    def _write_merged(self, folder: Path) -> None:
        encoder = Encoder(self.tokenizer)
        loading.add_stop_tokens(self.trained, self.tokenizer.eos_token_id, *encoder.stop_tokens())
        model = merged_model(self.trained, self.dtype)
        model.config.name_or_path = self.saved.base_name or ""  # which is recorded as its origin
        write_model(model, self.tokenizer, folder)

    def _measure_gguf(self, file: Path, tools: LlamaCpp) -> float | None:
        if not self.check:
            return None
        tokens = self._probe_tokens(self.tokenizer)
        with tools.serve(file) as server:
            prompt = _CONVERSATION if self.tokenizer.chat_template else str(_CONVERSATION[1]["content"])
            if server.tokenize(prompt)[: len(tokens)] != tokens:
                raise _check_failed("llama.cpp makes other tokens of a prompt than the model's tokenizer and template")
            likeliest, log_probs = server.predict(tokens)
        # The server gives only its likeliest tokens, so all others count as one.
        expected = self._predict(self.trained, tokens[:-1]).gather(1, likeliest)
        return _kl(_with_remainder(expected), _with_remainder(log_probs))

    def _probe_tokens(self, tokenizer: PreTrainedTokenizerBase) -> list[int]:
        encoder = Encoder(tokenizer)
        if tokenizer.chat_template:
            tokens = encoder.encode_unchecked(_CONVERSATION, {}, reply=True)
        else:
            tokens = encoder.encode_text(str(_CONVERSATION[1]["content"])).tolist()
        return tokens[: context_limit(self.trained)]

    @torch.no_grad()
    def _predict(self, model: PreTrainedModel, tokens: list[int]) -> Tensor:
        """Log-probs [token, vocabulary]. A reward model's are those of winning against a reward of 0, and losing."""
        with _InFloat32():
            logits = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].double()
        if self.saved.is_reward_model:
            logits = torch.stack([logits, torch.zeros_like(logits)], -1)
        return logits.log_softmax(-1)


class _InFloat32(TorchFunctionMode):
    """Casts 16-bit tensors as they are used. So rounding in the pass hides nothing, and no model is held in float32."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        def widen(tensor: Tensor) -> Tensor:
            is_weight = isinstance(tensor, torch.nn.Parameter) and not hasattr(tensor, "quant_state")
            return tensor.float() if is_weight and tensor.dtype in (torch.bfloat16, torch.float16) else tensor

        args, kwargs = tree_map_only(Tensor, widen, (args, kwargs or {}))
        return func(*args, **(kwargs or {}))


def _with_remainder(log_probs: Tensor) -> Tensor:
    remainder = (1 - log_probs.exp().sum(-1, keepdim=True)).clamp(min=1e-6)
    return torch.cat([log_probs, remainder.log()], -1).log_softmax(-1)


def _kl(expected: Tensor, actual: Tensor) -> float:
    """The mean over tokens, of log-probs [token, vocabulary]."""
    terms = torch.where(expected.exp() > 0, expected.exp() * (expected - actual), expected.exp())
    return float(terms.sum(-1).mean().clamp(min=0))


def _require_within(kl: float, tolerance: float) -> None:
    if not kl <= tolerance:
        problem = f"its predictions are {kl:.2g} nats a token from the trained model's, where {tolerance:g} is allowed"
        raise _check_failed(problem, "Try the dtype float32, or set")


def _check_failed(problem: str, remedy: str = "Set") -> InputError:
    return InputError(f"The export was not kept: {problem}. {remedy} check to false to keep it as it is.")
