"""The durable record of runs: append, read, lease."""

import os

from toolbound._core.errors import DefinitionError, needing_extra
from toolbound._journal.base import Journal


def open_journal(where: str | os.PathLike[str], *, create: bool = True) -> Journal:
    """Nothing is touched until the journal is used."""
    name = os.fspath(where) if isinstance(where, os.PathLike) else where
    if isinstance(name, str) and name.startswith(("postgresql://", "postgres://")):
        with needing_extra("postgres"):
            from toolbound._journal.postgres import PostgresJournal

        return PostgresJournal(name, create=create)
    if not isinstance(name, str) or name in ("", ":memory:") or "://" in name:
        raise DefinitionError('journal must be the path of a file, such as "runs.db", or a postgresql:// URL.')
    from toolbound._journal.sqlite import SqliteJournal

    return SqliteJournal(name, create=create)
