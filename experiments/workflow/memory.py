"""Whether each target fits its TPU slice, by the real compiler and without the hardware."""

from collections.abc import Iterator
from dataclasses import replace

from experiments.errors import LadderError, trainer_errors
from experiments.runs.hardware import slice_name
from experiments.workflow.plan import Plan


def memory_text(plan: Plan) -> Iterator[str]:
    """A line for each target, as soon as it is compiled. It raises at the end if one does not fit."""
    from marin_train import compile_for_tpu

    targets = [(each.run, slice_name(each.resources)) for each in plan.runs if each.role == "target"]
    # Seeds and mixtures do not change the compiled step.
    distinct = {(replace(run.settings, seed=0), run.model, name): run for run, name in targets if name}
    if not distinct:
        raise LadderError("--compile needs a target on a TPU slice. Set `tpu` under [hardware], or in a target.")
    yield "\nPeak memory of one chip, compiled for each target's slice:"
    too_large = []
    for (*_, name), run in distinct.items():
        with trainer_errors():
            compiled = compile_for_tpu(run.train_config(), run.seq_len, name)
        yield (
            f"  {run.flops:.3g} FLOPs, {run.total_params:,} parameters, batch {run.batch_size} on {name}: "
            f"{compiled.peak_bytes / 2**30:.2f} of {compiled.capacity_bytes / 2**30:.2f} GiB, "
            f"{'fits' if compiled.fits else 'DOES NOT FIT'}"
        )
        if not compiled.fits:
            too_large.append(f"{run.flops:.3g} FLOPs on {name}")
    if too_large:
        raise LadderError(f"Too large: {', '.join(too_large)}. Choose a larger slice or a smaller batch.")
