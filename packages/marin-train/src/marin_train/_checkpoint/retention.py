"""When a run saves, and which of its checkpoints it keeps."""

from collections.abc import Collection
from dataclasses import dataclass

from marin_train._checkpoint.folder import Checkpoint, find_checkpoints
from marin_train._checkpoint.manifest import Damaged
from marin_train._errors import require_counts, require_range


@dataclass(frozen=True)
class CheckpointConfig:
    """When to save, and what to keep. A run also saves at its last step and when it is asked to stop.

    Attributes:
        every_steps: Save at each multiple of this step.
        every_seconds: Save when this long has passed since the last save.
        keep: How many of the newest checkpoints stay.
        keep_every_steps: Save at each multiple of this step, and never delete those checkpoints.
    """

    every_steps: int | None = None
    every_seconds: float | None = 600.0
    keep: int = 2
    keep_every_steps: int | None = None

    def __post_init__(self) -> None:
        intervals = (name for name in ("every_steps", "keep_every_steps") if getattr(self, name) is not None)
        require_counts(self, "keep", *intervals)
        if self.every_seconds is not None:
            require_range(self, "every_seconds")


def delete_superseded(
    output_path: str, config: CheckpointConfig, newest: Checkpoint, damaged: Collection[Checkpoint]
) -> None:
    room, milestone = config.keep - 1, config.keep_every_steps
    for checkpoint in find_checkpoints(output_path):
        if checkpoint == newest or checkpoint.step > newest.step:
            continue
        kept_for_good = checkpoint.is_final or (milestone and checkpoint.step % milestone == 0)
        try:
            if checkpoint.manifest() is None:
                checkpoint.delete()
                continue
            whole = checkpoint not in damaged
        except Damaged:
            whole = False
        if whole and room > 0:  # A broken checkpoint must not take the place of a good one.
            room -= 1
        elif not kept_for_good:  # Even a damaged one may hold the weights whole.
            checkpoint.delete()
