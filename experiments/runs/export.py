"""A run's model, for transformers."""

from marin_data import TextEncoder

from experiments.errors import LadderError
from experiments.files import local_copy
from experiments.runs.run import Run
from experiments.runs.scoring_steps import load_trained


def export_run(run: Run, run_folder: str, folder: str) -> None:
    from marin_train import TrainError, save_hf

    with local_copy(f"{run_folder}/tokenizer") as tokenizer:
        # As in training, where this token ends each document and none begins it.
        eos_id = TextEncoder(tokenizer, run.data.corpus.settings.eos_token).eos_id
        try:
            model = load_trained(run_folder, run.model)
            save_hf(model, folder, tokenizer=tokenizer, eos_id=eos_id, add_bos=False, context_length=run.seq_len)
        except TrainError as error:
            raise LadderError(str(error)) from error
