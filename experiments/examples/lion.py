"""An optimizer of your own. In a ladder file: optimizer = "lion.py:Lion"."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import optax
from marin_train import Schedule, WarmupStableDecay


@dataclass(frozen=True)
class Lion:
    """Chen et al., arXiv 2302.06675. The recipe fills in `learning_rate` and `schedule` for each run."""

    learning_rate: float
    beta1: float = 0.9
    beta2: float = 0.99
    weight_decay: float = 0.1
    schedule: Schedule = field(default_factory=WarmupStableDecay)

    def transformation(self, roles: Mapping[str, str]) -> optax.GradientTransformation:
        """`roles` says of each weight whether it is a "matrix", a "norm", the "embedding" or the "head"."""
        decays = {name: role == "matrix" for name, role in roles.items()}
        # The recipe's rate is Adam's, whose steps are about a third as long as a sign.
        lion = optax.lion(self.learning_rate / 3, self.beta1, self.beta2, weight_decay=self.weight_decay, mask=decays)
        return optax.chain(optax.clip_by_global_norm(1.0), lion)
