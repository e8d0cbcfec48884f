"""The coefficient of the entropy bonus."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Controller:
    """Raises the coefficient while entropy is at or below the target, and lowers it otherwise."""

    target: float
    delta: float
    least: float
    most: float


@dataclass(frozen=True)
class Bonus:
    coefficient: float
    last_entropy: float = math.inf

    def applied(self, controller: Controller | None) -> float:
        """Under a controller, the bonus rests while entropy is above the target."""
        return self.coefficient if controller is None or self.last_entropy <= controller.target else 0.0

    def after(self, entropy: float, controller: Controller) -> "Bonus":
        if entropy <= controller.target:
            return Bonus(min(self.coefficient + controller.delta, controller.most), entropy)
        return Bonus(max(self.coefficient - controller.delta, controller.least), entropy)
