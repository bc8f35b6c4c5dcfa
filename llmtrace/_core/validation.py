"""Checks values that users type against a struct's annotations, and words the complaint."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta

LONGEST = 7 * 86_400

_SECONDS = "a number of seconds above 0, such as 30 or 0.5, with no unit or quotes"
Seconds = Annotated[float, Meta(gt=0, le=LONGEST, description=_SECONDS)]
Wait = Annotated[float, Meta(ge=0, le=LONGEST, description="a number of seconds, such as 0 or 2")]
Count = Annotated[int, Meta(ge=1, le=100_000, description="a whole number from 1 to 100000")]
Ratio = Annotated[float, Meta(gt=0, le=1, description="a share above 0 and up to 1, such as 0.7")]
Switch = Annotated[bool, Meta(description="true or false")]
Name = Annotated[str, Meta(min_length=1, description="a name in quotes")]


class SettingsError(ValueError):
    """A setting or an argument is unknown or has a bad value."""


def checked(key: str, value: object, annotation: Any, *, strict: bool = True) -> Any:
    """`value` as its annotated type. Without `strict`, text is read as a number or a switch."""
    try:
        return msgspec.convert(value, annotation, strict=strict)
    except msgspec.ValidationError:
        wanted = get_args(annotation)[-1].description
        raise SettingsError(f"{key} is {value!r:.80}; make it {wanted}") from None


def checked_table(
    table: Mapping[str, object], annotations: Mapping[str, Any], prefix: str = ""
) -> dict[str, Any]:
    for key in table:
        if key not in annotations:
            raise unknown("key", key, annotations, prefix)
    return {key: checked(prefix + key, value, annotations[key]) for key, value in table.items()}


def unknown(what: str, name: str, known: Iterable[str], prefix: str = "") -> SettingsError:
    choices = list(known)
    close = difflib.get_close_matches(str(name).lower(), choices, n=1)
    fix = f"did you mean {close[0]}?" if close else f"use one of: {', '.join(choices)}"
    return SettingsError(f"unknown {what} {f'{prefix}{name}'!r:.120}; {fix}")
