"""Loss scaling, without which small gradients vanish in float16."""

from dataclasses import dataclass

_PATIENCE = 2000  # updates without an overflow, after which the scale doubles


@dataclass
class LossScale:
    """It follows the summed gradient, which every rank sees alike. So all ranks skip the same steps."""

    value: float = 2.0**16
    clean_updates: int = 0

    def observe(self, *, overflowed: bool) -> None:
        self.clean_updates = 0 if overflowed else self.clean_updates + 1
        if overflowed:
            self.value = max(self.value / 2, 1.0)
        elif self.clean_updates == _PATIENCE:
            self.value, self.clean_updates = self.value * 2, 0
