"""A run's model, for transformers."""

from marin_data import TextEncoder

from experiments.errors import trainer_errors
from experiments.files import local_copy
from experiments.runs.run import Run
from experiments.runs.steps import own_model
from experiments.runs.weights import Weights


def export_run(run: Run, run_folder: str, folder: str) -> None:
    from marin_train import save_hf

    weights = Weights(run_folder, is_run=True, own_model=own_model(run))
    with local_copy(weights.tokenizer) as tokenizer, trainer_errors():
        settings = run.data.corpus.settings  # Documents begin and end as they did in training.
        eos_id = TextEncoder(tokenizer, settings.eos_token).eos_id
        model, add_bos = weights.load(), settings.add_bos
        save_hf(model, folder, tokenizer=tokenizer, eos_id=eos_id, add_bos=add_bos, context_length=run.context_length)
