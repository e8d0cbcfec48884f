"""Images in a forward pass.

On the packed path the model is given ids alone. Just before its decoder runs, each distinct image goes through the
tower once, and its features take the place of its placeholders' embeddings. That is inside the model's own call, so
an engine that shards the weights has gathered the tower's, on every rank, whether or not that rank has an image.
On the padded path the model is given the processor's tensors, and does all of this itself.
"""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from abreast.data.image_reader import ImageReader
from abreast.data.images import Key, Layout, Picture, find_pictures, has_images, token_ids
from abreast.errors import InputError
from abreast.model.attention import AttentionParams, AttentionView
from abreast.model.introspection import base_model, find_towers, tower_owner, vocab_size
from abreast.model.states import StateView

# Those whose use of an image is known to be the one described above. The tests hold each to its own forward pass.
PACKED_FAMILIES = frozenset(
    "idefics3 smolvlm qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 gemma3 gemma4 mistral3".split()  # noqa: SIM905
)
CACHE_BYTES = 2**29
_MEDIA_TOKENS = ("image", "video", "audio", "vision_start", "vision_end", "boi", "eoi")

# Gets an image's pixel values, and gives a context for the tower's pass over them.
TowerContext = Callable[[Tensor], AbstractContextManager[object]]


class FeatureCache:
    """A frozen tower's features of the latest images, [layer, token, hidden] each, up to `CACHE_BYTES`."""

    def __init__(self) -> None:
        self._features: OrderedDict[Key, Tensor] = OrderedDict()
        self._bytes = 0

    def __contains__(self, picture: Picture) -> bool:
        return picture.key in self._features

    def get(self, picture: Picture, compute: Callable[[], Tensor]) -> Tensor:
        if picture not in self:
            self._features[picture.key] = compute()
            self._bytes += self._features[picture.key].nbytes
        self._features.move_to_end(picture.key)
        while self._bytes > CACHE_BYTES and len(self._features) > 1:
            self._bytes -= self._features.popitem(last=False)[1].nbytes
        return self._features[picture.key]


@dataclass(frozen=True)
class Vision:
    """What a network needs to take images. It has a `cache` if its tower is frozen."""

    reader: ImageReader
    cache: FeatureCache | None = None

    def allows_packing(self, model: PreTrainedModel) -> bool:
        return model.config.model_type in PACKED_FAMILIES or not self.reader.in_use

    def read_ahead(self, sequences: Iterable[np.ndarray], *, packed: bool) -> None:
        self.reader.read_ahead(sequences, unless=lambda picture: packed and picture in (self.cache or ()))

    def never_sampled(self, model: PreTrainedModel) -> tuple[int, ...]:
        """The ids that stand for images and other media, in a run that has images."""
        names = (f"{name}_token_{suffix}" for name in _MEDIA_TOKENS for suffix in ("id", "index"))
        ids = {getattr(model.config, name, None) for name in names} if self.reader.in_use else set()
        return tuple(sorted(token for token in ids if token is not None and token < vocab_size(model)))

    @contextmanager
    def injecting(self, model: PreTrainedModel, tokens: np.ndarray, tower_context: TowerContext) -> Iterator[None]:
        """A context for one packed pass over `tokens`, in which the decoder gets their images' features."""
        if model.config.model_type not in PACKED_FAMILIES:
            raise InputError(
                f"This {model.config.model_type} model takes images only on the padded path, which is chosen if the "
                "trainer's data starts with any. Put a row with an image, or with the column 'images', first."
            )
        pictures = [picture for _, picture in find_pictures(tokens)]
        places = torch.from_numpy(_placeholders(model, tokens))

        def inject(_: nn.Module, args: tuple[object, ...], kwargs: dict[str, Any]) -> tuple[object, dict[str, Any]]:
            embeddings = kwargs["inputs_embeds"]
            distinct = {picture: self._features(model, picture, tower_context) for picture in dict.fromkeys(pictures)}
            first, *deeper = torch.cat([distinct[picture] for picture in pictures], 1).to(embeddings.dtype)
            mask = places.to(embeddings.device, non_blocking=True)[None]
            indices = places.nonzero()[:, 0].to(embeddings.device, non_blocking=True)
            kwargs = {**kwargs, "inputs_embeds": embeddings.index_copy(1, indices, first[None])}
            return args, {**kwargs, "visual_pos_masks": mask, "deepstack_visual_embeds": deeper} if deeper else kwargs

        with base_model(model).get_decoder().register_forward_pre_hook(inject, with_kwargs=True):
            yield

    def padded_inputs(self, model: PreTrainedModel, tokens: np.ndarray, device: torch.device) -> dict[str, Tensor]:
        """The ids and the images' tensors of [row, position] tokens, as the processor would give them for the batch."""
        flat = tokens.ravel()
        spans = list(find_pictures(flat))
        processed = {picture: self.reader.inputs(picture) for picture in dict.fromkeys(picture for _, picture in spans)}
        parts = [processed[picture] for _, picture in spans]
        inputs = {name: _pad_and_join([part.tensors[name] for part in parts]) for name in parts[0].tensors}
        for name in parts[0].per_token.keys() & inspect.signature(base_model(model).forward).parameters.keys():
            values = torch.zeros(len(flat), dtype=torch.long)
            for (span, _), part in zip(spans, parts, strict=True):
                values[span] = part.per_token[name]
            inputs[name] = values.view(tokens.shape)
        inputs["input_ids"] = torch.from_numpy(token_ids(flat)).long().view(tokens.shape)
        return {name: tensor.to(device, non_blocking=True) for name, tensor in inputs.items()}

    def _features(self, model: PreTrainedModel, picture: Picture, tower_context: TowerContext) -> Tensor:
        """[layer, token, hidden]: the embeddings, and what is added after each of the decoder's first layers.

        An image is encoded by itself, so that its features do not depend on its neighbours.
        """

        def encode() -> Tensor:
            owner: Any = tower_owner(model)
            device, accepted = next(owner.parameters()).device, inspect.signature(owner.get_image_features).parameters
            tensors = self.reader.inputs(picture).tensors
            inputs = {name: tensor.to(device) for name, tensor in tensors.items() if name in accepted}
            with tower_context(inputs["pixel_values"]):
                output = owner.get_image_features(**inputs, return_dict=True)
            layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
            return torch.stack([torch.cat([part.reshape(-1, part.shape[-1]) for part in layer]) for layer in layers])

        return self.cache.get(picture, encode) if self.cache and is_tower_frozen(model) else encode()


def is_tower_frozen(model: nn.Module) -> bool:
    return not any(weight.requires_grad for tower in find_towers(model) for weight in tower.parameters())


def _placeholders(model: PreTrainedModel, tokens: np.ndarray) -> np.ndarray:
    """[token]: which get a feature. The others of an image open, divide and close it."""
    return (tokens < 0) & (token_ids(tokens) == model.config.image_token_id)


def _pad_and_join(tensors: list[Tensor]) -> Tensor:
    shape = np.max([tensor.shape[1:] for tensor in tensors], 0)
    amounts = ([n for missing in (shape - tensor.shape[1:])[::-1] for n in (0, int(missing))] for tensor in tensors)
    return torch.cat([nn.functional.pad(tensor, amount) for tensor, amount in zip(tensors, amounts, strict=True)])


# Multimodal rotary positions


class Positions(NamedTuple):
    """`axes` is [3, token]: time, row and column. The next token's position is `shift` from the number of tokens."""

    axes: np.ndarray
    shift: int


def has_positions(tokens: np.ndarray) -> bool:
    """Whether a sequence has an image whose tokens have positions of their own."""
    return has_images(tokens) and any(picture.layout.grid for _, picture in find_pictures(tokens))


def rotary_positions(model: PreTrainedModel, tokens: np.ndarray) -> Positions:
    """Of a whole sequence. An image takes as many positions as its longer side has tokens."""
    axes, shift = np.tile(np.arange(len(tokens)), (3, 1)), 0
    for span, picture in find_pictures(tokens):
        if picture.layout.grid:
            own = _image_positions(model, picture.layout)
            saved = own.shape[1] - int(own.max()) - 1
            axes[:, span] = own + span.start + shift
            axes[:, span.stop :] -= saved
            shift -= saved
    return Positions(axes, shift)


def packed_positions(
    model: PreTrainedModel, sequences: list[np.ndarray], indices: list[np.ndarray], positions: np.ndarray
) -> np.ndarray:
    """The position ids of a pass: `positions` [token], or [3, token] if images change them.

    `indices[i]` says where the last tokens of `sequences[i]` lie in the pass.
    """
    if not any(map(has_positions, sequences)):
        return positions
    axes = np.tile(positions, (3, 1))
    for tokens, own in zip(sequences, indices, strict=True):
        axes[:, own] = rotary_positions(model, tokens).axes[:, len(tokens) - len(own) :]
    return axes


def _image_positions(model: PreTrainedModel, layout: Layout) -> np.ndarray:
    owner: Any = tower_owner(model)
    ids = torch.tensor([layout.tokens])
    types = (ids == model.config.image_token_id).int()
    axes, _ = owner.get_rope_index(ids, mm_token_type_ids=types, image_grid_thw=torch.tensor([layout.grid]))
    return axes[:, 0].numpy()


# Attention within an image


def with_bidirectional_images(model: PreTrainedModel, tokens: np.ndarray, view: AttentionView) -> AttentionView:
    """The view of a pass over `tokens`, in which an image's tokens see each other if the model has that."""
    sliding_only = getattr(model.config.get_text_config(), "use_bidirectional_attention", None) == "vision"
    if not (sliding_only or model.config.model_type == "gemma3"):
        return view
    edges = np.flatnonzero(np.diff(_placeholders(model, tokens), prepend=False, append=False))
    return _BidirectionalView(view, tuple(zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True)), sliding_only)


@dataclass(frozen=True)
class _BidirectionalView:
    view: AttentionView
    spans: tuple[tuple[int, int], ...]
    sliding_only: bool

    @functools.cached_property
    def states(self) -> StateView:
        return self.view.states

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        if params.window or not self.sliding_only:
            params = replace(params, bidirectional=self.spans)
        return self.view.attend(layer, query, key, value, params)
