"""Frozen dataclasses to and from JSON that people may have edited."""

import hashlib
import json
import reprlib
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from autoseg.errors import InputError, raise_faults
from autoseg.files import write_text
from autoseg.limits import MAX_JSON_BYTES

T = TypeVar("T")


class Record:
    """Base of stored dataclasses: a mistyped key is an error, not a setting that does nothing.

    Bounds go in `Annotated[..., Field(...)]`; rules across fields raise ValueError in
    `__post_init__`.
    """

    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)


def read_json(path: Path) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        seen: dict[str, Any] = {}
        for key, value in pairs:
            if key in seen:
                raise InputError(
                    f'{path} has the key "{key}" twice, with {reprlib.repr(seen[key])} and '
                    f"{reprlib.repr(value)}. Keep one."
                )
            seen[key] = value
        return seen

    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_JSON_BYTES} bytes. Check the file.")
    try:
        data = json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
        json.dumps(data, ensure_ascii=False).encode()  # half a character could never be written
        return data
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: {error.msg}. "
            "Correct it there; JSON allows no comments and no trailing commas."
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON text ({error}). Save it as UTF-8 JSON.") from None


def plain(value: Any) -> Any:
    """Dataclasses, tuples and paths as dicts, lists and strings; NaN as None."""
    return to_jsonable_python(value, inf_nan_mode="null")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(plain(value), indent=1, ensure_ascii=False) + "\n")


def digest(value: Any) -> str:
    """A short key that changes whenever `value` does."""
    return hashlib.sha256(json.dumps(plain(value), sort_keys=True).encode()).hexdigest()[:16]


_adapter = cache(TypeAdapter)


def parse(kind: type[T], data: Any, source: object) -> T:
    """Check plain `data` against `kind`; errors name `source`, the key and the value."""
    try:
        return _adapter(kind).validate_python(data)  # type: ignore[arg-type,return-value]
    except ValidationError as error:
        raise_faults([_describe(fault, source) for fault in error.errors()[:20]])
        raise


def _describe(fault: Any, source: object) -> str:
    key = ".".join(map(str, fault["loc"])) or "the top level"
    if fault["type"] == "missing":
        return f'{source}: "{key}" is missing. Add it.'
    if fault["type"] == "value_error":
        return f'{source}: in "{key}", {fault["ctx"]["error"]}. Correct it.'
    value = reprlib.repr(fault["input"])
    if fault["type"] in ("unexpected_keyword_argument", "extra_forbidden"):
        return f'{source}: "{key}" (set to {value}) is not a known key. Correct or remove it.'
    return f'{source}: "{key}" is {value}. {fault["msg"]}. Correct it.'


def check_version(data: Any, newest: int, source: object) -> None:
    version = data.get("format_version") if isinstance(data, dict) else None
    if isinstance(version, int) and version > newest:
        raise InputError(
            f'{source} has "format_version" {version}, but this autoseg reads up to {newest}. '
            "Upgrade autoseg to open it."
        )


def read_record(kind: type[T], path: Path) -> T:
    """Read a dataclass whose `format_version` default is the newest format understood."""
    data = read_json(path)
    check_version(data, kind.format_version, path)  # type: ignore[attr-defined]
    return parse(kind, data, path)
