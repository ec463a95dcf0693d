"""Which column holds which field of a run: the one that the user names, or else the one with its likeliest name."""

import difflib
import re
from collections.abc import Sequence

from marin_scaling._errors import ScalingError

# The words that may stand around a size's noun without changing its meaning, as in num_input_tokens_seen.
_FILLERS = (
    "(?:total|num|number|no|n|of|in|count|train|training|trained|trainable|seen|consumed|processed|used|cumulative|"
    "model|input|data|dataset|size|compute|throughput|args|scaling|userattrs|metrics)*"
)
# Trainers log their speed under such names as "tflops" and "throughput/tokens".
_NO_SPEED = "(?:(?=.*(?:total|compute))|(?!.*(?:throughput|[tp]flops)))"
_PARAMS = "(?:params?|parameters?)"
_NON_EMBEDDING = "(?:nonembed|nonembedding)"


def _any_name_for(noun: str) -> tuple[str, str]:
    name = f"{_NO_SPEED}{_FILLERS}(?:{noun}){_FILLERS}"
    return f"(?=.*total){name}", name


# Patterns for a column's `key`, the likeliest first.
NAMES: dict[str, tuple[str, ...]] = {
    "tokens": (
        "tokens",
        "throughputtotaltokens",
        "totaltokens",
        "(?:num|n|training)tokens",
        *_any_name_for("tokens?|toks"),
    ),
    "params": (
        *("params", "parametercount", "parameters|numparams|nparams|numparameters"),
        *_any_name_for(_PARAMS),
        *_any_name_for(f"{_NON_EMBEDDING}{_PARAMS}|{_PARAMS}{_NON_EMBEDDING}"),
    ),
    "flops": ("flops", "throughputtotalgflops", *_any_name_for("[gtpez]?flops?|flos|pfdays")),
    "active_params": (
        f"(?=.*param|.*size|nactive){_FILLERS}{_PARAMS}?activ(?:e|ated){_FILLERS}{_PARAMS}?{_FILLERS}(?:pertoken)?",
        f"(?=.*activ(?:e|ated))(?=.*{_NON_EMBEDDING}).*{_PARAMS}.*",
    ),
    "metric": ("loss", "metric", "bitsperbyte"),
    "label": ("label",),
    "budget": ("budget", "(?:flops?|compute)budget", "targetflops"),
    "name": ("name", "run", "runname", "displayname", "runid"),
    "seed": ("seed", "randomseed", "initseed"),
    "unique_tokens": ("uniquetokens", "uniquetrainingtokens"),
    "epochs": ("epochs",),
    "state": ("state", "status", "(?:run|trial|job)(?:state|status)"),
    "step": ("step", "globalstep", "trainstep", "train(?:er)?globalstep", "iter", "iteration", "checkpoint"),
    "final": ("final", "isfinal", "islast"),
    "lr": ("(?:peak|max|base|params?)?(?:lr|learningrate)", "optim(?:izer)?(?:lr|learningrate)"),
    "batch_tokens": (
        *(
            "batchtokens",
            "tokensper(?:batch|step)|batchsizetokens",
            "(?:total|global|effective)(?:train)?batch(?:size)?|gbsz?",
        ),
        *("trainertrainbatchsize", "trainbatchsize", "(?:params?)?batchsize", "batch", "bs"),
    ),
    "micro_batch": (
        "(?:perdevice|pergpu|device|local|(?:train)?micro)(?:train)?batch(?:size)?(?:pergpu)?",
        "batchsizeper(?:gpu|device)|mbs",
    ),
    "accumulation": (
        ".*grad(?:ient)?acc(?:um|umulation)?(?:steps)?|.*accumulategradbatches",
        "(?:num)?accum(?:ulation)?(?:steps)?|updatefreq",
    ),
    "devices": ("dp(?:size)?|dataparallel(?:size)?", "worldsize", "(?:num|n)?(?:devices|gpus)|ngpu"),
    "seq_len": ("seqlen", "seq(?:uence)?length", "maxseq(?:len|length)", "contextlength", "blocksize"),
}
SIZES = ("tokens", "params", "flops")
# These may mean something else, so they serve only where the table needs them, or its other sizes bear them out.
VAGUE_NAMES = {
    "tokens": "d|(?:training)?data(?:set)?size",
    "params": "n|(?:model)?size",
    "flops": "c|(?:training|total)?compute(?:pfdays)?",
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
_LOSS = re.compile(r"loss|bpb|bitsperbyte|crossentropy|^metric$|nll$")
_NO_LOSS = re.compile(
    r"(?:^| )(?:z|aux|balance|balancing|router) loss|loss (?:scale|std|sd|se|err|min|max|weight|step)\b"
)
_TRACKERS_PREFIX = re.compile(r"^(summary|config)[./]", re.IGNORECASE)
_ANY_NAME = re.compile("|".join(["summary|config", *(pattern for names in NAMES.values() for pattern in names)]))
_MOST_SHOWN = 12


def key(name: str) -> str:
    """A name without its case, its punctuation, or the prefix that W&B's API gives it."""
    return re.sub(r"[\W_]+", "", _TRACKERS_PREFIX.sub("", name.strip()).casefold())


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


def count_known(header: Sequence[str], chosen: Sequence[str] = ()) -> int:
    """How much a line looks like a header. Braces and quotes come from a cell that was split at the wrong place."""
    wanted = {key(name) for name in chosen if name}
    names = [name for name in header if len(name) < 100 and not re.search(r"[{}'\"]", name)]
    return len({key(n) for n in names if key(n) in wanted or is_loss(n) or _ANY_NAME.fullmatch(_without_unit(n))})


def candidates(header: Sequence[str], field: str, patterns: Sequence[str] = ()) -> list[list[str]]:
    """The columns that could hold a field, in groups of equally likely ones, the likeliest first."""
    is_count = field in (*SIZES, "active_params")
    groups: dict[tuple[bool, int], list[str]] = {}
    for name in header:
        plain = _without_unit(name) if is_count else key(name[:200])
        ranks = [rank for rank, pattern in enumerate(patterns or NAMES[field]) if re.fullmatch(pattern, plain)]
        # A tracker's summary has a setting's last value, such as the end of the rate's schedule.
        is_logged = not is_count and field != "metric" and name.casefold().startswith(("summary/", "summary."))
        # The field's exact name comes before other spellings of it, such as config/name.
        if ranks and not (name != field and key(name) == field and field in header):
            groups.setdefault((is_logged, ranks[0]), []).append(name)
    return [groups[rank] for rank in sorted(groups)]


def find_column(header: Sequence[str], wanted: str) -> str:
    """The column that a user named."""
    if column := match(header, wanted):
        return column
    near = difflib.get_close_matches(wanted, header, n=1)
    raise ScalingError(f"There is no column {wanted!r}. " + (f"Did you mean {near[0]!r}?" if near else listing(header)))


def how_to_name(*fields: str) -> str:
    flags = " or ".join(f"--column {field}=NAME" for field in fields)
    return f'Choose the column with {flags}, or in Python columns={{"{fields[0]}": "NAME"}}.'


def match(header: Sequence[str], wanted: str) -> str | None:
    matches = [name for name in header if name == wanted] or [name for name in header if key(name) == key(wanted)]
    if len(matches) > 1:
        raise ScalingError(f"{len(matches)} columns are called {wanted!r}. {listing(matches)} Name or rename one.")
    return matches[0] if matches else None


def listing(header: Sequence[str]) -> str:
    rest = len(header) - _MOST_SHOWN
    shown = ", ".join(repr(name[:60]) for name in header[:_MOST_SHOWN]) or "none"
    return f"The columns are {shown}{f' and {rest} more' if rest > 0 else ''}."


def _unit_of(word: str) -> float | None:
    if re.fullmatch(r"x?1e\d\d?", word):
        return float(word.lstrip("x"))
    return next((factor for pattern, factor in _UNITS.items() if re.fullmatch(pattern, word)), None)


def _without_unit(column: str) -> str:
    parts = words(_TRACKERS_PREFIX.sub("", column.strip()))
    return "".join(word for word in parts if "flop" in word or word == "pfdays" or not _unit_of(word))
