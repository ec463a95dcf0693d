"""A fine-tuned run, as a chat model for transformers."""

from dataclasses import dataclass, field

from experiments.files import write_whole
from experiments.runs.weights import EXECUTION


@dataclass(frozen=True)
class Export:
    run: str
    tokenizer: str
    folder: str
    context_length: int = field(metadata=EXECUTION)
    """The run's own fingerprint covers it."""
    card: str = field(metadata=EXECUTION)


def export(config: Export) -> None:
    from marin_train import load_model, save_hf

    model = load_model(config.run, finished=True)
    save_hf(model, config.folder, tokenizer=config.tokenizer, context_length=config.context_length)
    write_whole(f"{config.folder}/README.md", config.card.encode())
