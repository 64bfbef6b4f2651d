"""Finds the names and values in rows, frames and objects. Their libraries are known by shape, and never imported."""

import math
import re
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import fields, is_dataclass
from inspect import iscoroutinefunction, ismemberdescriptor
from types import SimpleNamespace
from typing import Any

from toolbound._tools.redaction import scrub, without_fields

_NOT_LOADED = "[not loaded]"
# A longer series is shown as rows, which can stop at the limit. As one object it would be read whole.
_MOST_LABELS = 1000
_ROWS_A_FETCH = 200
_LOGIN = re.compile(r"://[^\s/@]{1,400}@")


class RowOfPairs(list[tuple[Any, Any]]):
    """Names with their values. Unlike a dict, it can hold the two `id` columns of a join."""


def has(value: Any, *names: str) -> bool:
    """Whether the value's class has these attributes. An instance may invent any attribute, or run a query for it."""
    return all(hasattr(value.__class__, name) for name in names)


def is_a(value: Any, library: str, *names: str) -> bool:
    return any(kind.__name__ in names and kind.__module__.startswith(library) for kind in type(value).__mro__)


def unwrapped(value: Any) -> Any:
    """Convert a data library's object to a record, an iterator of rows, or a plain value. Others are unchanged."""
    if is_a(value, "pandas", "NaTType", "NAType") or is_a(value, "numpy", "MaskedConstant"):
        return None
    if is_a(value, "pandas", "DataFrame"):
        return _frame_rows(value)
    if is_a(value, "pandas", "Series"):
        if len(value) <= _MOST_LABELS and value.index.is_unique:
            return RowOfPairs((label, _cell(item)) for label, item in value.items())
        return _frame_rows(value.to_frame("value" if value.name is None else value.name))
    if is_a(value, "numpy", "ndarray"):
        # Each row of a `matrix` is a matrix again.
        return iter(value.A if is_a(value, "numpy", "matrix") else value) if value.ndim else value[()]
    if is_a(value, "numpy", "generic"):
        return _numpy_scalar(value)
    if is_a(value, "sqlalchemy", "Result", "FilterResult"):
        if not getattr(value, "returns_rows", True):
            return {"rowcount": value.rowcount}
        return _async_result_rows(value) if has(value, "__aiter__") else _result_rows(value)
    if has(value, "fetchone") and hasattr(value, "description"):
        # A named cursor lives on the server, and may have no description before its first row.
        if not (value.description or getattr(value, "name", None)):
            return {"rowcount": value.rowcount}
        return _async_cursor_rows(value) if iscoroutinefunction(value.fetchone) else _cursor_rows(value)
    return _row(value)


def _row(value: Any) -> Any:
    if isinstance(value, Sequence):
        names = value.keys() if has(value, "keys") else getattr(value, "_fields", None)  # type: ignore[attr-defined]
        if names and len(names := list(names)) == len(value) and not isinstance(value, Mapping):
            return RowOfPairs(zip(names, value, strict=True))
    elif has(value, "keys", "__getitem__") and callable(value.keys):
        return RowOfPairs((key, value[key]) for key in value.keys())  # noqa: SIM118 (some rows iterate over values)
    return value


def _frame_rows(frame: Any) -> Iterator[RowOfPairs]:
    index = frame.index
    only_counts = is_a(index, "pandas", "RangeIndex") and index.name is None and (index.start, index.step) == (0, 1)
    levels = [] if only_counts else ["index" if name is None else name for name in index.names]
    names = [*levels, *frame.columns]
    for label, *cells in frame.itertuples(name=None):
        labels = label if len(levels) > 1 else [label][: len(levels)]
        yield RowOfPairs(zip(names, map(_cell, [*labels, *cells]), strict=True))


def _cell(value: Any) -> Any:
    """pandas writes NaN for a missing value, even in a column of text."""
    return None if isinstance(value, float) and math.isnan(value) else value


def _numpy_scalar(value: Any) -> Any:
    if value.dtype.names:
        return RowOfPairs((name, value[name]) for name in value.dtype.names)
    # `item()` would turn a time into a count of nanoseconds, and a float32 0.1 into 0.10000000149.
    if value.dtype.kind in "Mmc":
        return None if str(value) == "NaT" else str(value)
    return float(str(value)) if value.dtype.kind == "f" else value.item()


def _result_rows(result: Any) -> Iterator[Any]:
    """Yield the rows, and close the result. A half-read result would keep its cursor, and perhaps a lock."""
    with closing(result):
        yield from result


async def _async_result_rows(result: Any) -> AsyncIterator[Any]:
    try:
        async for row in result:
            yield row
    finally:
        await result.close()


def _cursor_rows(cursor: Any) -> Iterator[Any]:
    """The cursor stays open, since the application may use it for its next statement."""
    while has(cursor, "fetchmany") and (rows := cursor.fetchmany(_ROWS_A_FETCH)):
        yield from (_named(row, cursor) for row in rows)
    while (row := cursor.fetchone()) is not None:
        yield _named(row, cursor)


async def _async_cursor_rows(cursor: Any) -> AsyncIterator[Any]:
    """Each fetch may be a trip to a thread or a server, and the time for reading is short."""
    while has(cursor, "fetchmany") and (rows := await cursor.fetchmany(_ROWS_A_FETCH)):
        for row in rows:
            yield _named(row, cursor)
    while (row := await cursor.fetchone()) is not None:
        yield _named(row, cursor)


def _named(row: Any, cursor: Any) -> Any:
    names = (column[0] for column in cursor.description)
    return RowOfPairs(zip(names, row, strict=True)) if type(row) in (tuple, list) else row


def declared_fields(value: Any) -> RowOfPairs | None:
    """The fields of an ORM instance or a dataclass."""
    if has(value, "_sa_class_manager") and (state := vars(value).get("_sa_instance_state")):
        return _public(_loaded(state).items())
    if is_dataclass(value):
        return RowOfPairs((field.name, getattr(value, field.name)) for field in fields(value))
    return None


def _loaded(state: Any) -> dict[str, Any]:
    """Reading an attribute could run a query, so only what the instance holds already is taken."""
    mapper = state.mapper
    found = {column.key: _NOT_LOADED if state.identity else None for column in mapper.column_attrs}
    # A commit expires every column, but the session still knows the primary key.
    for column, part in zip(mapper.primary_key, state.identity or (), strict=False):
        found[mapper.get_property_by_column(column).key] = part
    return found | {field.key: state.dict[field.key] for field in mapper.attrs if field.key in state.dict}


def attributes(value: Any) -> RowOfPairs:
    """The public attributes of an object that has no `__str__` or `__repr__`. Properties are not run."""
    kind: Any = type(value)
    if not isinstance(value, SimpleNamespace) and (kind.__str__, kind.__repr__) != (object.__str__, object.__repr__):
        return RowOfPairs()
    return _public(_held(value).items())


def holds_data(value: Any) -> bool:
    return bool(_held(value))


def _held(value: Any) -> dict[str, Any]:
    slots = (name for base in type(value).__mro__ for name, member in vars(base).items() if ismemberdescriptor(member))
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})


def _public(pairs: Iterable[tuple[str, Any]]) -> RowOfPairs:
    """Drop private fields and mask secrets. Unlike a dict's keys, these fields were not chosen for the model."""
    public = {name: item for name, item in pairs if not name.startswith("_")}
    public |= {name: scrub(item) for name, item in public.items() if isinstance(item, str) and _LOGIN.search(item)}
    return RowOfPairs(without_fields(public, ("password_hash", "hashed_password")).items())
