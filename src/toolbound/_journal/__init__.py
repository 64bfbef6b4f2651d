"""The durable record of runs: append, read, lease."""

import os

from toolbound._core.errors import DefinitionError
from toolbound._journal.base import Journal


def open_journal(where: str | os.PathLike[str], *, create: bool = True) -> Journal:
    """Nothing is touched until the journal is used."""
    name = os.fspath(where) if isinstance(where, os.PathLike) else where
    if not isinstance(name, str) or name in ("", ":memory:") or "://" in name:
        raise DefinitionError('journal must be the path of a file, such as "runs.db".')
    from toolbound._journal.sqlite import SqliteJournal

    return SqliteJournal(name, create=create)
