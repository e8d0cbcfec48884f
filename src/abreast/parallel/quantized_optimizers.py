"""What bitsandbytes' 8-bit and paged optimizers need besides torch's interface."""

from typing import TYPE_CHECKING, TypeGuard

from torch import Tensor, nn
from torch.optim import Optimizer

if TYPE_CHECKING:
    from bitsandbytes.optim.optimizer import Optimizer8bit

_MOMENTS = ("state1", "state2")


def is_bitsandbytes(optimizer: Optimizer) -> "TypeGuard[Optimizer8bit]":
    return any(cls.__module__.startswith("bitsandbytes.") for cls in type(optimizer).__mro__)


def keep_embeddings_in_32_bits(optimizer: "Optimizer8bit", model: nn.Module) -> None:
    """As transformers does: rare tokens share a block's scale with frequent ones, so 8 bits would lose their moments.

    Their state is made now, and an update follows its dtype. An override would stay in the process for later runs.
    """
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    bits, optimizer.args.optim_bits = optimizer.args.optim_bits, 32
    for group_index, group in enumerate(optimizer.param_groups):
        for index, weight in enumerate(group["params"]):
            if bits == 8 and weight in embeddings:
                optimizer.init_state(group, weight, group_index, index)
    optimizer.args.optim_bits = bits


def load_state_dict(optimizer: "Optimizer8bit", state_dict: dict[str, object]) -> None:
    """Load the moments into the optimizer's own kind of buffer. Its own method would leave paged ones unpaged."""
    existing = dict(optimizer.state)
    optimizer.load_state_dict(state_dict, move_to_device=False)
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            if name in _MOMENTS:
                buffer = existing.get(weight, {}).get(name)  # a paged buffer is never freed, so it is used again
                if buffer is None or buffer.dtype != value.dtype:
                    buffer = optimizer.get_state_buffer(weight.new_empty(()).expand(value.shape), value.dtype)
                state[name] = buffer.copy_(value)
            elif isinstance(value, Tensor):
                state[name] = value.to(weight.device)
