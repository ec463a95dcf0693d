"""A run's model, for transformers."""

from experiments.errors import LadderError
from experiments.runs.run import Run
from experiments.runs.scoring_steps import load_trained


def export_run(run: Run, run_folder: str, folder: str) -> None:
    from marin_train import TrainError, save_hf

    try:
        save_hf(
            load_trained(run_folder, run.model), folder, tokenizer=f"{run_folder}/tokenizer", context_length=run.seq_len
        )
    except TrainError as error:
        raise LadderError(str(error)) from error
