"""Arguments and flags that several commands take."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import click

from marin_scaling._errors import ScalingError
from marin_scaling._table.numbers import parse_column

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


class TakesBudgets(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Lets `--predict 1e21 1e22` stand for `--predict 1e21 --predict 1e22`, which is all that click knows."""
        expanded: list[str] = []
        for arg in args:
            if expanded[-2:-1] == ["--predict"] and _is_number(arg):
                expanded.append("--predict")
            expanded += arg.split("=", 1) if arg.startswith("--predict=") else [arg]
        return super().parse_args(ctx, expanded)


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def pairs(_: click.Context, parameter: click.Parameter, values: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for value in values:
        name, equals, text = value.partition("=")
        if not equals:
            raise click.BadParameter(f"{value!r} is not of the form {parameter.metavar}.")
        if found.setdefault(name, text) != text:
            raise click.BadParameter(f"{name!r} is given twice, as {found[name]!r} and as {text!r}.")
    return found


def _budgets(_: click.Context, __: click.Parameter, values: Sequence[float]) -> Sequence[float]:
    if not all(0 < value < math.inf for value in values):
        raise click.BadParameter("A budget is a number of FLOPs above zero, such as 1e21.")
    return values


def number(text: str) -> float:
    """A count as it may be typed: 7e9, 7B or 7,000,000,000. NaN if it is none."""
    try:
        return parse_column("", [("", text)], ".")[0][0]
    except ScalingError:
        return math.nan


def share(text: str) -> float:
    """0.02 or 2%. NaN if it is neither."""
    return number(text.removesuffix("%")) / (100 if text.endswith("%") else 1)


def sizes(_: click.Context, parameter: click.Parameter, values: Sequence[str]) -> list[tuple[float, ...]]:
    """Counts with colons between them: at least two, and at most as many as the flag's metavar shows."""
    form = parameter.metavar or ""
    models = [tuple(map(number, value.split(":"))) for value in values]
    for value, model in zip(values, models, strict=True):
        if not 2 <= len(model) <= form.count(":") + 1 or not all(1 <= count < math.inf for count in model):
            raise click.BadParameter(f"{value!r} is not of the form {form}, such as 7e9:2e12 or 7B:2T.")
    return models


def count(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    if text is not None and not 1 <= number(text) < math.inf:
        raise click.BadParameter(f"{text!r} is not a count, such as 2e12 or 2T.")
    return None if text is None else number(text)


runs = click.argument("runs", type=click.Path(path_type=Path))
metric = click.option("--metric", metavar="COLUMN", help="The loss column, if it is not called loss.")
predict = click.option(
    "--predict", metavar="FLOPS ...", type=float, multiple=True, callback=_budgets, help="Budgets to forecast."
)
column = click.option(
    "--column", metavar="FIELD=COLUMN", multiple=True, callback=pairs, help="Such as params=N. Repeatable."
)
where = click.option(
    "--where", metavar="COLUMN=TEXT", multiple=True, callback=pairs, help="Keep only such rows. Repeatable."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
