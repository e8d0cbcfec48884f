"""A transformers model as a function from a micro-batch of samples to `Outputs`: packed if it can be, else padded."""

import copy
import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from abreast.data.images import has_images, token_ids
from abreast.data.plan import input_length
from abreast.data.sample import Sample
from abreast.errors import InputError
from abreast.model.activations import Activations
from abreast.model.attention import PACKED_ATTENTION, AttentionView, use_attention
from abreast.model.capacity import spare_memory_gauge
from abreast.model.devices import compute_device
from abreast.model.dtypes import expert_forwards
from abreast.model.head import Head
from abreast.model.introspection import find_blocks, find_towers, vocab_size
from abreast.model.kernels import Forward, Forwards
from abreast.model.kernels.attention import Segment
from abreast.model.kernels.blocks import Fuser
from abreast.model.kernels.decoding import DecodingWeights
from abreast.model.kernels.linear import embedding_forwards
from abreast.model.mixers import mask_forwards, mixer_forwards
from abreast.model.packing import Prefix, TreeView, pack
from abreast.model.recomputation import Budget, recomputing_forwards
from abreast.model.routing import FREE, Choices, mismatch, routing_forwards
from abreast.model.vision import Vision, packed_positions, with_bidirectional_images

_TOWER_ACTIVATIONS = 24  # that a tower's block keeps for each patch, in multiples of its width


class Routing(NamedTuple):
    """What the routers of a mixture of experts did, summed over a micro-batch's tokens and layers.

    Attributes:
        probabilities: [expert], the routers' probabilities. Differentiable.
        choices: [expert], how often each was among the top k.
        decisions: The number of tokens times the number of routers.
    """

    probabilities: Tensor
    choices: Tensor
    decisions: int


class Outputs(NamedTuple):
    """A model's outputs for a micro-batch. `token` runs over the targets of all its samples, in order.

    A tensor that the model does not compute is empty. Logits are divided by the temperature first.

    Attributes:
        log_probs: [token], the target's log-probability. Differentiable.
        entropy: [token], the entropy of the predicted distribution, in nats. Differentiable.
        correct: [token], whether the target is the likeliest token.
        mean_logit: [token], the mean logit over the vocabulary. Only from a `detailed` head.
        collision: [token], the log of the sum of squared probabilities. Only from a `detailed` head.
        hidden: [token, hidden], the head's input, or the logits where the model computes those whole. Differentiable.
        values: [token] from a value head, or [sample] from a reward model, which computes nothing else. Differentiable.
        routing: What the routers did, if the model has a load-balancing loss.
        rerouted: [token], the share of layers whose router chose other experts than in sampling, if those are known.
    """

    log_probs: Tensor
    entropy: Tensor
    correct: Tensor
    mean_logit: Tensor
    collision: Tensor
    hidden: Tensor
    values: Tensor
    routing: Routing | None
    rerouted: Tensor | None = None

    @classmethod
    def of(cls, log_probs: Tensor, entropy: Tensor) -> Self:
        """Outputs whose other fields are empty."""
        empty = log_probs.new_empty(0)
        return cls(log_probs, entropy, log_probs.new_empty(0, dtype=torch.bool), empty, empty, empty, empty, None)


class _ModelOutput(Protocol):
    logits: Tensor
    hidden_states: tuple[Tensor, ...]
    router_logits: tuple[Tensor, ...]


class _Batch(NamedTuple):
    """The model's keyword arguments, and indices into its flattened outputs: of the targets, and of all real tokens."""

    inputs: dict[str, object]
    loss_indices: Tensor
    token_indices: list[np.ndarray]
    host_loss_indices: np.ndarray


@dataclass(frozen=True)
class Network(ABC):
    """A model, and how to run it. `abreast.model.probe` finds out whether it can be `packed` and `fused`.

    Attributes:
        packed: Samples are packed into a prefix tree, not padded.
        fused: The modules that `kernels.blocks` recognises run its forwards.
        dtype: The dtype of autocast.
        dropout: The model is in training mode while it learns.
        routed: `Outputs.routing` is computed.
        sampler_routing: The sampler records the routers' choices, which training compares with its own, or replays.
        sharded: An engine shards the model. It hooks gradients, so none is added in place, and has no room for copies.
        recompute_every: Every n-th block uses activation checkpointing, none if 0, and as many as needed if None.
        offload: The inputs of those blocks wait in host memory.
        small_tiles: The MLP and the head take fewer tokens at a time, which is slower and changes their rounding.
        compiler: Compiles each block's forward, for learning.
        vision: What it needs to take images, if it does.
    """

    model: PreTrainedModel
    packed: bool = False
    fused: bool = False
    dtype: torch.dtype = torch.float32
    dropout: bool = False
    routed: bool = False
    sampler_routing: Literal["compare", "replay"] | None = None
    sharded: bool = False
    recompute_every: int | None = 0
    offload: bool = False
    small_tiles: bool = False
    compiler: Callable[[Forward], Forward] | None = None
    vision: Vision | None = None

    in_use: ClassVar[list[nn.Module]] = []  # the models that are `running`

    @abstractmethod
    def score(self, samples: list[Sample], prefix: Prefix | None = None) -> Outputs:
        """Run a micro-batch whose samples all start with `prefix`. Call it inside `running`."""

    @abstractmethod
    def _forward(self, inputs: dict[str, object]) -> tuple[Tensor, _ModelOutput]:
        """Run the model. Returns what `score` reads for each input token, flattened, and the model's own output."""

    @property
    def device(self) -> torch.device:
        return compute_device(self.model)

    @property
    def shares_prefixes(self) -> bool:
        """Whether micro-batches may share a `Prefix`. A router's loss needs every token inside the micro-batch."""
        return self.packed and not self.routed

    @property
    def scores_prefixes(self) -> bool:
        """Whether a shared prefix may hold loss positions."""
        return False

    def autocast(self) -> torch.autocast:
        # With gradients, the cache would hold a copy of every trained weight, even of a block that is recomputed.
        enabled, cached = self.dtype != torch.float32, not torch.is_grad_enabled()
        return torch.autocast(self.device.type, self.dtype, enabled, cache_enabled=cached)

    @contextmanager
    def running(self, *, learn: bool, decode: DecodingWeights | None = None) -> Iterator[None]:
        """Set the model up for `prefix` and `score` and, with `learn`, their backward passes. All is undone after."""
        model, blocks = self.model, self._blocks
        with ExitStack() as stack:
            self.in_use.append(model)
            stack.callback(self.in_use.remove, model)
            for module in (model, *blocks):
                if reshard := getattr(module, "reshard", None):  # FSDP2 may keep weights gathered after a forward pass
                    stack.callback(reshard)
            stack.callback(model.train, model.training)
            model.train(learn and self.dropout)
            for tower in find_towers(model) if self.vision and self.vision.cache else ():
                tower.eval()  # its features serve every pass
            stack.enter_context(torch.set_grad_enabled(learn))
            if self.packed:
                stack.enter_context(use_attention(model, PACKED_ATTENTION))
                stack.enter_context(_replace_forwards(mixer_forwards(model) | mask_forwards(model)))
            forwards = {} if self.dtype == torch.float32 else expert_forwards(model, self.dtype, decode=bool(decode))
            if learn and self.compiler:
                forwards |= {block: self.compiler(block.forward) for block in blocks}
            else:
                forwards |= self._fast_forwards(learn, decode)
            stack.enter_context(_replace_forwards(forwards))
            if self.sampler_routing:
                stack.enter_context(_replace_forwards(routing_forwards(model)))
            yield

    def read_ahead(self, sequences: Iterable[np.ndarray]) -> None:
        """Say which sequences come next, in order, so that their images are decoded before they are needed."""
        if self.vision:
            self.vision.read_ahead(sequences, packed=self.packed)

    def prefix(
        self, tokens: np.ndarray, after: Prefix | None = None, *, scored: bool = False, room_for: int = 0
    ) -> Prefix:
        """Compute a shared prefix. `after` holds its first tokens. If `scored`, it may hold loss positions.

        Its activations leave room for passes of `room_for` tokens, which run before its own backward pass.
        """
        prefix = Prefix(len(tokens))
        start = after.length if after else 0
        view = TreeView([Segment(start, len(tokens) - start, ())], past=after, store_in=prefix)
        output_indices = None if scored else np.zeros(0, np.int64)
        positions = packed_positions(
            self.model, [tokens], [np.arange(len(tokens) - start)], np.arange(start, len(tokens))
        )
        inputs = self._packed_inputs(tokens[start:], positions, view, output_indices)
        with self._recomputing(inputs, room_for):
            outputs, _ = self._forward(inputs)
        if scored:
            if after:
                assert after.outputs is not None
                outputs = torch.cat([after.outputs, outputs])
            prefix.outputs = prefix.detach(outputs)
        return prefix

    def run_packed(
        self,
        tokens: np.ndarray | Tensor,
        positions: np.ndarray | Tensor,
        view: AttentionView,
        output_indices: np.ndarray | None = None,
        choices: Choices | None = None,
    ) -> Tensor:
        """One pass over [token] ids. A policy returns its head's input, which is right at least at `output_indices`."""
        inputs = self._packed_inputs(tokens, positions, view, output_indices)
        if self.routed:  # or transformers would compute its balancing loss for every sampled token
            inputs["output_router_logits"] = False
        if choices:
            inputs["abreast_choices"] = choices
        with self._recomputing(inputs):
            return self._forward(inputs)[0]

    @functools.cached_property
    def activations(self) -> Activations:
        return Activations.of(self.model, self.dtype, fused=self.fused, tiled=self.small_tiles)

    @functools.cached_property
    def _blocks(self) -> list[nn.Module]:
        return find_blocks(self.model)

    def _recomputing(self, inputs: dict[str, object], room_for: int = 0) -> AbstractContextManager[None]:
        """A context for one forward pass, which sets up its activation checkpointing."""
        if self.recompute_every == 0 or not torch.is_grad_enabled():
            return nullcontext()
        input_ids = inputs["input_ids"]
        assert isinstance(input_ids, Tensor)
        budget = None if self.recompute_every else self._budget(input_ids.numel(), room_for)
        blocks = self._blocks[:: self.recompute_every]
        return _replace_forwards(recomputing_forwards(blocks, budget, offload=self.offload))

    def _budget(self, tokens: int, room_for: int) -> Budget:
        sizes = self.activations
        reserve = tokens * sizes.backward + self._head_bytes(max(tokens, room_for))
        if room_for:  # and for the gradients of the prefix's keys and values
            reserve += sizes.peak(room_for, kept=0, offloaded=self.offload) + tokens * sizes.num_blocks * sizes.kv
        reserve += _missing_gradient_bytes(self.model)
        return Budget(
            spare_memory_gauge(self.device), reserve, tokens * sizes.block + sizes.block_weights, sizes.num_blocks
        )

    def _recomputing_tower(self, pixels: Tensor) -> AbstractContextManager[None]:
        """As `_recomputing`, for the tower's pass over one image."""
        if self.recompute_every == 0 or not torch.is_grad_enabled():
            return nullcontext()
        blocks, budget = find_blocks(self.model.get_encoder("image")), None
        if not self.recompute_every:
            config = self.model.config.vision_config
            patches = pixels.numel() // (3 * config.patch_size**2)
            size = patches * config.hidden_size * _TOWER_ACTIVATIONS * self.dtype.itemsize
            budget = Budget(
                spare_memory_gauge(self.device), 2 * size + _missing_gradient_bytes(self.model), size, len(blocks)
            )
        return _replace_forwards(recomputing_forwards(blocks, budget, offload=False))

    def _head_bytes(self, tokens: int) -> int:
        return 0

    def _fast_forwards(self, learn: bool, decode: DecodingWeights | None) -> Forwards:
        fuser = Fuser(self.dtype, self.sharded, decode, self.small_tiles)
        forwards = fuser.forwards(self.model) if self.fused and self.packed else fuser.plain_layer_forwards(self.model)
        return forwards | embedding_forwards(self.model) if learn and not self.sharded else forwards

    def _call_model(self, inputs: dict[str, object]) -> _ModelOutput:
        if hasattr(self.model.config.get_text_config(), "output_router_logits"):
            inputs = {"output_router_logits": self.routed, **inputs}
        images: AbstractContextManager[None] = nullcontext()
        if isinstance(tokens := inputs.get("abreast_image_tokens"), np.ndarray):
            inputs = {name: value for name, value in inputs.items() if value is not tokens}
            images = self._require_vision().injecting(self.model, tokens, self._recomputing_tower)
        with self.autocast(), images:
            return self.model(**inputs, use_cache=False, return_dict=True)

    def _require_vision(self) -> Vision:
        if not (self.vision and find_towers(self.model)):
            raise InputError(f"A row has an image, which this {self.model.config.model_type} model cannot take.")
        return self.vision

    def _collate(self, samples: list[Sample], prefix: Prefix | None) -> _Batch:
        return self._pack(samples, prefix) if self.packed else self._pad(samples)

    def _pack(self, samples: list[Sample], prefix: Prefix | None) -> _Batch:
        start = prefix.length if prefix else 0
        # No token after the last loss position is computed, unless the routers' loss counts it.
        length = len if self.routed else input_length
        sequences = [sample.tokens[: length(sample)] for sample in samples]
        tree = pack([tokens[start:] for tokens in sequences], start)
        positions = packed_positions(self.model, sequences, tree.indices, tree.positions)
        num_tokens = len(tree.tokens)
        prefix_indices = num_tokens + np.arange(start)  # `score` puts the prefix's outputs after the tree's
        loss_indices = _loss_indices(samples, [np.append(prefix_indices, indices) for indices in tree.indices])
        output_indices = np.unique(loss_indices[loss_indices < num_tokens])
        inputs = self._packed_inputs(tree.tokens, positions, TreeView(tree.segments, past=prefix), output_indices)
        return _Batch(inputs, self._to_device(loss_indices), tree.indices, loss_indices)

    def _pad(self, samples: list[Sample]) -> _Batch:
        lengths = np.array([len(sample) for sample in samples])
        mask = np.arange(lengths.max()) < lengths[:, None]
        input_ids = np.zeros(mask.shape, np.int64)
        input_ids[mask] = np.concatenate([sample.tokens for sample in samples])
        token_indices = np.split(np.flatnonzero(mask), lengths.cumsum()[:-1])
        inputs: dict[str, object] = {"input_ids": self._to_device(input_ids), "attention_mask": self._to_device(mask)}
        if has_images(input_ids.ravel()):
            inputs |= self._require_vision().padded_inputs(self.model, input_ids, self.device)
        loss_indices = _loss_indices(samples, token_indices)
        return _Batch(inputs, self._to_device(loss_indices), token_indices, loss_indices)

    def _packed_inputs(
        self,
        tokens: np.ndarray | Tensor,
        positions: np.ndarray | Tensor,
        view: AttentionView,
        output_indices: np.ndarray | None = None,
    ) -> dict[str, object]:
        """The model's keyword arguments. With `output_indices`, the outputs at other tokens may be anything.

        `positions` is [token], or [3, token] for multimodal rotary positions.
        """
        images = {}
        if isinstance(tokens, np.ndarray) and has_images(tokens):
            images["abreast_image_tokens"] = tokens
            view, tokens = with_bidirectional_images(self.model, tokens, view), token_ids(tokens)
        input_ids, position_ids = self._to_device(tokens[None]), self._to_device(positions[..., None, :])
        inputs: dict[str, object] = {
            **images,
            "input_ids": input_ids,
            "position_ids": position_ids,
            "abreast_positions": position_ids,  # not every block passes those on
            # Without a mask, transformers would search the positions for packing, and wait for the device to do so.
            "attention_mask": torch.ones_like(input_ids),
            "abreast_view": view,
        }
        if self.fused and output_indices is not None and len(output_indices) < len(tokens):
            inputs["abreast_output_indices"] = self._to_device(output_indices)
        return inputs

    def _to_device(self, values: np.ndarray | Tensor) -> Tensor:
        return torch.as_tensor(values, dtype=torch.long).to(self.device, non_blocking=True)


@dataclass(frozen=True)
class Policy(Network):
    """A causal language model. With `valued`, its `v_head` also gives a value at each loss position."""

    head: Head = Head(None)  # noqa: RUF009
    temperature: float = 1.0
    valued: bool = False

    @property
    def scores_prefixes(self) -> bool:
        return self.head.linear is not None and not (self.valued or self.sampler_routing)

    def score(self, samples: list[Sample], prefix: Prefix | None = None) -> Outputs:
        batch = self._collate(samples, prefix)
        sampled = self._sampled_experts(samples)
        choices = None if sampled is None else Choices(self._replayed_experts(batch, sampled))
        options = {"output_hidden_states": self.valued, **({"abreast_choices": choices} if choices else {})}
        with self._recomputing(batch.inputs):
            hidden, output = self._forward({**batch.inputs, **options})
        if prefix and prefix.outputs is not None:
            hidden = torch.cat([hidden, prefix.outputs])
        hidden = hidden.index_select(0, batch.loss_indices)
        targets = self._to_device(np.concatenate([sample.targets for sample in samples]))
        values = hidden.new_empty(0, dtype=torch.float32)
        if self.valued:
            last_hidden = output.hidden_states[-1].flatten(0, -2)
            values = self.model.get_submodule("v_head")(last_hidden[batch.loss_indices])[:, 0]
        routing = self._routing(output.router_logits, batch.token_indices) if self.routed else None
        scores = self._sized_head.score(hidden, targets, self.temperature, in_place=not self.sharded)
        rerouted = None
        if choices and sampled is not None:
            rerouted = mismatch(choices.own.index_select(0, batch.loss_indices), self._to_device(sampled))
        return Outputs(*scores, hidden, values, routing, rerouted)

    def _sampled_experts(self, samples: list[Sample]) -> np.ndarray | None:
        """[target, layer, k], if the sampler has recorded them."""
        if not (self.sampler_routing and all("experts" in sample.per_token for sample in samples)):
            return None
        return np.concatenate([sample.per_token["experts"] for sample in samples])

    def _replayed_experts(self, batch: _Batch, sampled: np.ndarray) -> Tensor | None:
        if self.sampler_routing != "replay":
            return None
        input_ids = batch.inputs["input_ids"]
        assert isinstance(input_ids, Tensor)
        experts = np.full((input_ids.numel(), *sampled.shape[1:]), FREE, sampled.dtype)
        experts[batch.host_loss_indices] = sampled  # on the host, since rows that share a token write to one place
        return self._to_device(experts)

    def _forward(self, inputs: dict[str, object]) -> tuple[Tensor, _ModelOutput]:
        if self.head.linear is None:
            output = self._call_model(inputs)
            return output.logits.flatten(0, -2), output
        head_inputs = []

        def intercept(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            """Keep the head's input, and hand the head no tokens."""
            head_inputs.append(args[0])
            return args[0][..., :0, :]

        with self.head.linear.register_forward_pre_hook(intercept):
            output = self._call_model(inputs)
        return head_inputs[0].flatten(0, -2), output

    def _head_bytes(self, tokens: int) -> int:
        logits = tokens * vocab_size(self.model)
        return 12 * logits if self.head.linear is None else 8 * min(logits, self._sized_head.tile_elements(self.device))

    @property
    def _sized_head(self) -> Head:
        return dataclasses.replace(self.head, small_tiles=self.small_tiles)

    def _routing(self, router_logits: tuple[Tensor, ...], token_indices: list[np.ndarray]) -> Routing:
        indices = self._to_device(np.concatenate(token_indices))
        probabilities = torch.cat([logits.flatten(0, -2)[indices].float().softmax(-1) for logits in router_logits])
        top_experts = probabilities.topk(self.model.config.get_text_config().num_experts_per_tok).indices
        choices = torch.zeros_like(probabilities).scatter_(1, top_experts, 1.0).sum(0)
        return Routing(probabilities.sum(0), choices, len(probabilities))


@dataclass(frozen=True)
class Scorer(Network):
    """A reward model: a sequence classifier with one label. Its rewards are `Outputs.values`.

    A decoder is read at each sample's one loss position. An encoder pools for itself.
    """

    @property
    def is_decoder(self) -> bool:
        return hasattr(self.model, "score")  # transformers' name for the layer that scores every token

    def score(self, samples: list[Sample], prefix: Prefix | None = None) -> Outputs:
        batch = self._collate(samples, prefix)
        with self._recomputing(batch.inputs):
            if self.is_decoder:
                token_rewards, _ = self._forward(batch.inputs)
                rewards = token_rewards[batch.loss_indices].float()
            else:
                with self.autocast():
                    rewards = self.model(**batch.inputs).logits[:, 0].float()
        empty = rewards.new_empty(0)
        return Outputs.of(empty, empty)._replace(values=rewards)

    def _forward(self, inputs: dict[str, object]) -> tuple[Tensor, _ModelOutput]:
        rewards: list[Tensor] = []
        with self.model.get_submodule("score").register_forward_hook(lambda _, __, output: rewards.append(output)):
            output = self._call_model(inputs)
        return rewards[0].flatten(), output


class Reference:
    """The reference model: `ref_policy` if the user has one, or else a frozen copy of the policy as it is now.

    A copy shares the policy's frozen weights, so with LoRA it costs only a second adapter.
    """

    def __init__(self, policy: Policy, ref_policy: Policy | None = None) -> None:
        self._trained_model = policy.model
        self._trained_names = [name for name, weight in policy.model.named_parameters() if weight.requires_grad]
        vision = policy.vision  # a copy shares a frozen tower, and so its features
        if ref_policy is None:
            frozen = {id(weight): weight for weight in policy.model.parameters() if not weight.requires_grad}
            model, head = copy.deepcopy((policy.model, policy.head), memo=frozen)
            ref_policy = dataclasses.replace(policy, model=model.requires_grad_(False), head=head)
            self._unshared_names = self._trained_names
        else:
            self._unshared_names = [name for name, _ in ref_policy.model.named_parameters()]
            if vision:
                packed = ref_policy.packed and vision.allows_packing(ref_policy.model)
                ref_policy, vision = dataclasses.replace(ref_policy, packed=packed), Vision(vision.reader)
        head = dataclasses.replace(ref_policy.head, detailed=False)
        self.policy = dataclasses.replace(
            ref_policy,
            head=head,
            temperature=policy.temperature,
            routed=False,
            sampler_routing=None,
            valued=False,
            small_tiles=policy.small_tiles,
            vision=vision,
        )

    def unshared_weights(self) -> dict[str, Tensor]:
        """The weights that it does not share with the policy, by name."""
        return {name: self.policy.model.get_parameter(name) for name in self._unshared_names}

    @torch.no_grad()
    def sync(self, alpha: float) -> None:
        """`reference = (1 - alpha) * reference + alpha * policy`."""
        for name, weight in self.state_dict().items():
            weight.lerp_(self._trained_model.get_parameter(name), alpha)

    def state_dict(self) -> dict[str, Tensor]:
        """The weights that `sync` changes."""
        return {name: self.policy.model.get_parameter(name) for name in self._trained_names}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, weight in state.items():
            self.policy.model.get_parameter(name).copy_(weight)


def _loss_indices(samples: list[Sample], token_indices: list[np.ndarray]) -> np.ndarray:
    pairs = zip(samples, token_indices, strict=True)
    return np.concatenate([indices[sample.loss_positions] for sample, indices in pairs])


def _missing_gradient_bytes(model: nn.Module) -> int:
    """Of the gradients that the backward pass has yet to allocate on this rank."""
    weights = (weight for weight in model.parameters() if weight.requires_grad and weight.grad is None)
    return sum(getattr(weight, "_local_tensor", weight).nbytes for weight in weights)


@contextmanager
def _replace_forwards(forwards: Forwards) -> Iterator[None]:
    originals = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, original in originals.items():
            del vars(module)["forward"]
            if original is not None:
                vars(module)["forward"] = original
