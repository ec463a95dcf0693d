"""Which column of a table holds which field of a run."""

import difflib
import re
from collections.abc import Mapping, Sequence

from marin_scaling._errors import ScalingError

Names = Mapping[str, Sequence[str]]

SIZES = ("tokens", "params", "flops")
# By preference: our name, then Levanter's, then other common ones.
NAMES: Names = {
    "tokens": ("tokens", "throughput/total_tokens", "total_tokens", "num_tokens", "n_tokens", "training_tokens"),
    "params": ("params", "parameter_count", "parameters", "num_params", "n_params", "num_parameters"),
    "flops": ("flops", "throughput/total_gflops", "total_gflops", "gflops", "total_flops", "training_flops", "flop"),
    "metric": ("loss", "metric", "bits_per_byte"),
    "label": ("label",),
    "budget": ("budget", "flops_budget", "compute_budget", "flop_budget", "target_flops"),
    "name": ("name", "run", "run_name", "display_name", "run_id"),
    "seed": ("seed", "random_seed", "init_seed"),
    "unique_tokens": ("unique_tokens", "unique_training_tokens"),
    "epochs": ("epochs",),
}
# Any other name of a size is one of these nouns among words that only say "in all", such as num_input_tokens_seen.
_NOUNS = {
    "tokens": r"tokens?|toks",
    "params": r"params?|parameters?",
    "flops": r"[gtpez]?flops?|flos|pfdays",
}
_FILLERS = re.compile(
    "total|num|number|no|n|of|in|count|train|training|trained|trainable|seen|consumed|processed|used|cumulative|model|"
    "input|data|dataset|size|compute|throughput|config|summary|args|active|activated|non|embed|embedding|scaling"
)
# These may mean something else, so they serve only where the table needs them, or its other sizes bear them out.
_LAST_RESORTS = {
    "tokens": ("D", "data_size", "dataset_size", "training_dataset_size"),
    "params": ("N", "model_size", "size"),
    "flops": ("C", "compute", "training_compute", "total_compute"),
}
_UNITS = {
    r"k|thousands?": 1e3,
    r"m|mn|millions?": 1e6,
    r"b|bn|billions?|gflops?": 1e9,
    r"t|trillions?|tflops?": 1e12,
    r"pflops?": 1e15,
    r"eflops?": 1e18,
    r"zflops?": 1e21,
    r"pfdays": 8.64e19,
}
_POWER_OF_TEN = r"x?1e\d\d?"
_LOSS = re.compile(r"loss|bpb|bitsperbyte|crossentropy|^metric$|nll$")
_NO_LOSS = re.compile(
    r"(?:^| )(?:z|aux|balance|balancing|router) loss|loss (?:scale|std|sd|se|err|min|max|weight|step)\b"
)
_MOST_SHOWN = 12


def key(name: str) -> str:
    """A name without its case, its punctuation, or the prefix that W&B's API gives it."""
    return re.sub(r"[\W_]+", "", re.sub(r"^(summary|config)[./]", "", name.strip().casefold()))


def words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:200]).casefold()
    joined = re.sub(r"(?:pf|p(?:eta)?flops?(?:/s)?)[\W_]?days?", "pfdays", spaced)
    return re.findall(r"[^\W_]+", re.sub(r"10\^(\d)", r"1e\1", joined))


def unit(column: str) -> float:
    """What a count's column is in units of: 1e6 for "Params (M)", and 1e9 for "total_gflops"."""
    parts = words(column)
    if re.search(r"\b(?:total)?g ?flops?\b", " ".join(parts)):
        return 1e9
    # A letter alone, or before the noun, is a symbol or part of a name.
    units = [_unit_of(word) for index, word in enumerate(parts) if index or len(word) > 1]
    return next(filter(None, units), 1.0)


def is_loss(column: str) -> bool:
    return bool(_LOSS.search(key(column))) and not _NO_LOSS.search(" ".join(words(column)))


def count_known(header: Sequence[str], chosen: Mapping[str, str], names: Names = NAMES) -> int:
    known = {key(name) for usual in (*names.values(), chosen.values()) for name in usual if name}
    short = {name for name in header if len(name) < 100}
    return len({key(name) for name in short if key(name) in known or is_loss(name) or _size_named(name)})


def find_column(header: Sequence[str], wanted: str) -> str:
    """The column that a user named."""
    if column := match(header, wanted):
        return column
    near = difflib.get_close_matches(wanted, header, n=1)
    raise ScalingError(f"There is no column {wanted!r}. " + (f"Did you mean {near[0]!r}?" if near else listing(header)))


def assign_columns(
    header: Sequence[str], chosen: Mapping[str, str], names: Names = NAMES, *, needs_sizes: bool = True
) -> tuple[dict[str, str], list[str]]:
    """Field -> column, for every field that the table has, and a note of each choice that could have gone otherwise.

    `chosen` overrides the usual names, and there an empty name leaves a field unread.
    """
    columns = {field: find_column(header, name) for field, name in chosen.items() if name}
    free = [name for name in header if name not in columns.values()]
    notes = []
    for field in (field for field in names if field not in chosen):
        options = _options(free, field, names[field])
        if options:
            columns[field] = options[0]
        if len(options) > 1 and field in SIZES and key(options[0]) != field:
            notes.append(
                f"The {field} are taken from column {options[0]!r}, not from {', '.join(map(repr, options[1:]))}. "
                + how_to_name(field)
            )

    if len(columns.keys() & SIZES) < 2:
        for field in (field for field in SIZES if field not in columns and field not in chosen):
            if column := last_resort(free, field):
                columns[field] = column
                notes.append(f"The {field} are taken from column {column!r}.")
    if len(columns.keys() & SIZES) == 1 and "flops" not in columns and "budget" in columns:
        columns["flops"] = columns["budget"]
    if needs_sizes and len(columns.keys() & SIZES) < 2:
        missing = [field for field in SIZES if field not in columns]
        raise ScalingError(
            f"Found no column for {' or '.join(missing)}, and a run needs two of {', '.join(SIZES)}. {listing(header)} "
            + how_to_name(*missing)
        )
    return columns, notes


def last_resort(header: Sequence[str], field: str) -> str | None:
    usual = {key(name) for name in _LAST_RESORTS[field]}
    return next((name for name in header if _without_unit(name) in usual), None)


def only_loss(header: Sequence[str], taken: Mapping[str, str]) -> str:
    likely = [name for name in header if name not in taken.values() and is_loss(name)]
    if len(likely) != 1:
        raise ScalingError(f"Choose the loss with --metric, or in Python metric=. {listing(likely or header)}")
    return likely[0]


def how_to_name(*fields: str) -> str:
    flags = " or ".join(f"--column {field}=NAME" for field in fields)
    return f'Name the column with {flags}, or in Python columns={{"{fields[0]}": "NAME"}}.'


def match(header: Sequence[str], wanted: str) -> str | None:
    matches = [name for name in header if name == wanted] or [name for name in header if key(name) == key(wanted)]
    if len(matches) > 1:
        raise ScalingError(f"{len(matches)} columns are called {wanted!r}. Rename all but one.")
    return matches[0] if matches else None


def listing(header: Sequence[str]) -> str:
    rest = len(header) - _MOST_SHOWN
    shown = ", ".join(repr(name[:60]) for name in header[:_MOST_SHOWN]) or "none"
    return f"The columns are {shown}{f' and {rest} more' if rest > 0 else ''}."


def _options(header: Sequence[str], field: str, usual: Sequence[str]) -> list[str]:
    """The columns that could hold a field, the likeliest first."""
    exact = next(filter(None, (match(header, name) for name in usual)), None)
    # Compute is spent on a sparse model's active parameters.
    loose = sorted(
        (name for name in header if name != exact and _size_named(name) == field),
        key=lambda name: ("activ" not in key(name), "embed" in key(name), "total" not in key(name), len(name)),
    )
    return [exact, *loose] if exact else loose


def _size_named(column: str) -> str | None:
    parts = words(column)
    for field, noun in _NOUNS.items():
        rest = [word for word in parts if not re.fullmatch(noun, word)]
        if len(rest) == len(parts) - 1 and all(_FILLERS.fullmatch(word) or _unit_of(word) for word in rest):
            # Trainers log their speed under such names as "tflops" and "throughput/tokens".
            is_speed = {"throughput", "tflops", "pflops"} & set(parts) and not {"total", "compute"} & set(parts)
            return None if is_speed else field
    return None


def _unit_of(word: str) -> float | None:
    if re.fullmatch(_POWER_OF_TEN, word):
        return float(word.lstrip("x"))
    return next((factor for pattern, factor in _UNITS.items() if re.fullmatch(pattern, word)), None)


def _without_unit(column: str) -> str:
    return "".join(word for word in words(column) if not _unit_of(word))
