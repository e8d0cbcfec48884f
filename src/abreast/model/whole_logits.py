"""Running a model plainly, on padded rows and to whole logits, as hooks and adapters with virtual tokens need."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from abreast.data.collators import Inputs
from abreast.data.examples import Placed
from abreast.data.images import has_images
from abreast.model.dtypes import narrowest_dtype
from abreast.model.head import Head
from abreast.model.introspection import has_adapter
from abreast.model.network import Network, Outputs, Policy, Scorer

N = TypeVar("N", bound=Network)


def has_virtual_tokens(model: PreTrainedModel) -> bool:
    """Whether its adapter adds tokens before each row, or watches a row's tokens. Neither can be packed."""
    if not has_adapter(model):
        return False
    config = model.active_peft_config
    return bool(config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None))


@dataclass(frozen=True)
class _Plain(Network):
    @classmethod
    def of(cls: type[N], model: PreTrainedModel, dtype: torch.dtype) -> N:
        return cls(model, dtype=narrowest_dtype(model) if dtype == torch.float32 else dtype)

    @contextmanager
    def called(self, input_ids: Tensor) -> Iterator[None]:
        """Inside `running`, a context in which other code calls the model on about this many tokens."""
        model, was_training = self.model, self.model.training
        model.training = torch.is_grad_enabled()  # hooks ask it. Its layers keep the mode that dropout needs.
        try:
            with self._recomputing({"input_ids": input_ids}), self.autocast():
                yield
        finally:
            model.training = was_training

    def image_inputs(self, input_ids: Tensor) -> Inputs:
        """For [row, position] ids with images' own among them: the model's ids, and the processor's tensors."""
        if not has_images(ids := input_ids.cpu().numpy()):
            return {}
        return dict(self._require_vision().padded_inputs(self.model, ids, torch.device("cpu")))

    def call(self, model: nn.Module, inputs: Inputs, scored: Sequence[Placed]) -> tuple[Outputs, ModelOutput]:
        """Run `model`, which is this network's or stands for it. Returns the samples' outputs, and the model's own."""
        arguments = tree_map_only(Tensor, lambda tensor: tensor.to(self.device), dict(inputs))
        if hasattr(self.model.config.get_text_config(), "output_router_logits"):
            arguments["output_router_logits"] = self.routed
        output = model(**{**arguments, "use_cache": False, "return_dict": True})
        with torch.autocast(self.device.type, enabled=False):
            return self._read(output, scored, inputs["input_ids"].shape), output

    def _read(self, output: ModelOutput, scored: Sequence[Placed], shape: Sequence[int]) -> Outputs:
        """`shape` is the ids': [row, position]."""
        raise NotImplementedError


@dataclass(frozen=True)
class PlainPolicy(_Plain, Policy):
    def _read(self, output: ModelOutput, scored: Sequence[Placed], shape: Sequence[int]) -> Outputs:
        _drop_virtual_tokens(output, shape)
        indices = self._to_device(np.concatenate([one.indices[one.sample.loss_positions] for one in scored]))
        targets = self._to_device(np.concatenate([one.sample.targets for one in scored]))
        logits = output["logits"].flatten(0, 1).index_select(0, indices)
        routing = self._routing(output["router_logits"], [one.indices for one in scored]) if self.routed else None
        scores = self.head.score(logits, targets, self.temperature, in_place=False)
        return Outputs(*scores, logits, logits.new_empty(0), routing)

    def _forward(self, inputs: Inputs) -> tuple[Tensor, ModelOutput]:  # type: ignore[override]
        output = self._call_model(inputs)
        assert isinstance(output, ModelOutput)
        _drop_virtual_tokens(output, inputs["input_ids"].shape)
        return output["logits"].flatten(0, 1), output


@dataclass(frozen=True)
class PlainScorer(_Plain, Scorer):
    @contextmanager
    def padded_with(self, pad_token_id: int) -> Iterator[None]:
        """A decoder finds the end of a row by its config's pad token, and may have none."""
        config = self.model.config.get_text_config()
        own, config.pad_token_id = config.pad_token_id, pad_token_id
        try:
            yield
        finally:
            config.pad_token_id = own

    def _read(self, output: ModelOutput, scored: Sequence[Placed], shape: Sequence[int]) -> Outputs:
        rewards = output["logits"][[int(one.indices[0]) // shape[1] for one in scored], 0].float()
        empty = rewards.new_empty(0)
        return Outputs.of(empty, empty)._replace(values=rewards)

    def _forward(self, inputs: Inputs) -> tuple[Tensor, ModelOutput]:  # type: ignore[override]
        rewards, output = super()._forward(inputs)
        assert isinstance(output, ModelOutput)
        return _own_positions(rewards[:, None], inputs["input_ids"].shape).flatten(), output


def as_plain(network: Network) -> PlainPolicy | PlainScorer:
    """The same model and settings, without its fast paths."""
    fields = {field.name: getattr(network, field.name) for field in dataclasses.fields(network) if field.init}
    fields |= {"packed": False, "fused": False}
    if isinstance(network, Policy):
        fields["head"] = Head(None, detailed=network.head.detailed)
    return PlainPolicy(**fields) if isinstance(network, Policy) else PlainScorer(**fields)


def _drop_virtual_tokens(output: ModelOutput, shape: Sequence[int]) -> None:
    output["logits"] = _own_positions(output["logits"], shape)
    if output.get("router_logits"):
        output["router_logits"] = tuple(_own_positions(logits, shape) for logits in output["router_logits"])


def _own_positions(values: Tensor, shape: Sequence[int]) -> Tensor:
    """[row, position, value], without the positions that an adapter has put before each row."""
    return values.reshape(shape[0], -1, values.shape[-1])[:, -shape[1] :]
