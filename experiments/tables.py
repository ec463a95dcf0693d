"""The base of every table of a ladder file, and the kinds of value that several tables share."""

import os
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from experiments.files import is_url

MAX_SEEDS = 100


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


def beside_the_file(location: str, info: ValidationInfo) -> str:
    if is_url(location) or not info.context:
        return location
    joined = os.path.join(info.context["folder"], os.path.expanduser(location))
    return joined if is_url(joined) else os.path.abspath(joined)


def distinct(values: list[Any]) -> list[Any]:
    seen = set()
    for value in values:
        if value in seen:
            raise ValueError(f"{value!r} is listed twice")
        seen.add(value)
    return values


def matching(pattern: str, otherwise: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{otherwise}, not {text!r}")
        return text

    return AfterValidator(check)


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


# Names and versions become folder names in the store.
Name = Annotated[
    str, matching(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,79}", "use only letters, digits and inner `_`, `.` and `-`, up to 80")
]
# A bare 2026.10 would be read as 2026.1, so only whole numbers may go without quotes.
Version = Annotated[Name, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
Text = Annotated[str, Field(min_length=1)]
Location = Annotated[Text, AfterValidator(beside_the_file)]
Positive = Annotated[float, Field(gt=0)]
Whole = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[Whole, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Seeds = Annotated[list[Seed], Field(min_length=1, max_length=MAX_SEEDS), AfterValidator(distinct)]
