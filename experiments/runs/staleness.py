"""Stale steps, in a line for each cause."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from marin_steps import Entry

from experiments.wording import first_few

TOOLKIT_PACKAGES = ("marin_data", "marin_scaling", "marin_sft", "marin_steps", "marin_train", "experiments")


def stale_notes(entries: Iterable[Entry]) -> Iterator[str]:
    by_cause = defaultdict(list)
    for entry in entries:
        by_cause[_cause(entry)].append(entry.name)
    for cause, names in by_cause.items():
        yield (
            f"{first_few(names)} {'are' if len(names) > 1 else 'is'} stale: {cause}. "
            "Give `--stale rebuild` to build again, or `--stale accept` to keep what is stored."
        )


def _cause(entry: Entry) -> str:
    packages = {module.partition(".")[0] for module in entry.changed_modules}
    if entry.has_other_reasons or not packages.issubset(TOOLKIT_PACKAGES):
        return "; ".join(entry.reasons)
    return "the toolkit's own code has changed"
