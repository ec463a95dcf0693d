"""Which column of a table holds which field of a run."""

import difflib
import re
from collections.abc import Mapping, Sequence

from marin_scaling._errors import ScalingError

# By preference: our name, then Levanter's, then other common ones.
NAMES = {
    "tokens": ("tokens", "throughput/total_tokens", "total_tokens", "num_tokens", "n_tokens", "training_tokens"),
    "params": ("params", "parameter_count", "parameters", "num_params", "n_params", "num_parameters"),
    "flops": ("flops", "throughput/total_gflops", "total_gflops", "gflops", "total_flops", "training_flops", "flop"),
    "metric": ("loss", "metric"),
    "label": ("label",),
    "budget": ("budget", "flops_budget"),
    "name": ("name", "run", "run_name"),
    "seed": ("seed", "random_seed", "init_seed"),
    "unique_tokens": ("unique_tokens", "unique_training_tokens"),
}
_MOST_SHOWN = 12


def key(name: str) -> str:
    """A name without its case, its punctuation, or the prefix that W&B's API gives it."""
    return re.sub(r"[\W_]+", "", re.sub(r"^(summary|config)[./]", "", name.strip().casefold()))


def flops_unit(column: str) -> float:
    return 1e9 if key(column).endswith("gflops") else 1.0


def count_known(header: Sequence[str], chosen: Mapping[str, str]) -> int:
    known = {key(name) for names in (*NAMES.values(), chosen.values()) for name in names}
    return len(known & {key(name) for name in header})


def find_column(header: Sequence[str], wanted: str) -> str:
    """The column that a user named."""
    if column := _match(header, wanted):
        return column
    near = difflib.get_close_matches(wanted, header, n=1)
    raise ScalingError(f"There is no column {wanted!r}. " + (f"Did you mean {near[0]!r}?" if near else listing(header)))


def assign_columns(header: Sequence[str], chosen: Mapping[str, str]) -> dict[str, str]:
    """Field -> column, for every field that the table has. `chosen` overrides the usual names."""
    columns = {field: find_column(header, name) for field, name in chosen.items()}
    free = [name for name in header if name not in columns.values()]
    for field, names in NAMES.items():
        if field not in columns and (column := next(filter(None, (_match(free, name) for name in names)), None)):
            columns[field] = column

    if len(columns.keys() & {"tokens", "params", "flops"}) < 2:
        missing = " or ".join(field for field in ("tokens", "params") if field not in columns)
        raise ScalingError(
            f"Found no column for {missing}. {listing(header)} "
            'Name yours with --column params=NAME, or in Python columns={"params": "NAME"}.'
        )
    if "metric" not in columns:
        likely = [name for name in free if re.search("loss|bpb|bitsperbyte", key(name))]
        if len(likely) != 1:
            raise ScalingError(f"Choose the loss with --metric, or in Python metric=. {listing(likely or header)}")
        columns["metric"] = likely[0]
    return columns


def _match(header: Sequence[str], wanted: str) -> str | None:
    matches = [name for name in header if name == wanted] or [name for name in header if key(name) == key(wanted)]
    if len(matches) > 1:
        raise ScalingError(f"{len(matches)} columns are called {wanted!r}. Rename all but one.")
    return matches[0] if matches else None


def listing(header: Sequence[str]) -> str:
    rest = len(header) - _MOST_SHOWN
    shown = ", ".join(repr(name[:60]) for name in header[:_MOST_SHOWN]) or "none"
    return f"The columns are {shown}{f' and {rest} more' if rest > 0 else ''}."
