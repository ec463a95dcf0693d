"""Whether each target fits its TPU slice, by the real compiler and without the hardware."""

from collections.abc import Iterator

from experiments.errors import LadderError
from experiments.ladder.hardware import slice_name
from experiments.ladder.recipes import Recipe
from experiments.ladder.stages import Run
from experiments.ladder.training import train_config


def memory_text(targets: list[Run], recipe: Recipe) -> Iterator[str]:
    """A line for each target, as soon as it is compiled. It raises at the end if one does not fit."""
    from marin_train import TrainError, compile_for_tpu

    # Seeds and mixtures do not change the compiled step.
    distinct = {(run.candidate, name): run.budget for run in targets if (name := slice_name(run.step.resources))}
    if not distinct:
        raise LadderError("--compile needs a target on a TPU slice. Set `tpu` under [hardware], or in a target.")
    yield "\nPeak memory of one chip, compiled for each target's slice:"
    too_large = []
    for (candidate, name), budget in distinct.items():
        try:
            compiled = compile_for_tpu(train_config(candidate, 0, recipe.numerics), candidate.seq_len, name)
        except TrainError as error:
            raise LadderError(str(error)) from error
        yield (
            f"  {budget:.3g} FLOPs, {candidate.params:,} parameters, batch {candidate.batch_size} on {name}: "
            f"{compiled.peak_bytes / 2**30:.2f} of {compiled.capacity_bytes / 2**30:.2f} GiB, "
            f"{'fits' if compiled.fits else 'DOES NOT FIT'}"
        )
        if not compiled.fits:
            too_large.append(f"{budget:.3g} FLOPs on {name}")
    if too_large:
        raise LadderError(f"Too large: {', '.join(too_large)}. Choose a larger slice or a smaller batch.")
