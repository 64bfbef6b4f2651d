"""The durable record of conversations and their runs. Everything else reaches it through `Store`."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from pathlib import Path

from toolbound._core.errors import DefinitionError, needing_extra
from toolbound._journal.database import OldFormat, blocking
from toolbound._journal.store import Store

_only_reads: ContextVar[bool] = ContextVar("toolbound_only_reads", default=False)


def open_store(where: str | os.PathLike[str], *, create: bool = True, read_only: bool = False) -> Store:
    """Make the store for a file path or a PostgreSQL URL. It does not connect until it is first used."""
    read_only = read_only or _only_reads.get()
    name = os.fspath(where) if isinstance(where, os.PathLike) else where
    if isinstance(name, str) and name.startswith(("postgresql://", "postgres://")):
        with needing_extra("postgres"):
            from toolbound._journal.postgres import Postgres

        return Store(Postgres(name, create=create, read_only=read_only))
    if not isinstance(name, str) or name in ("", ":memory:") or "://" in name:
        raise DefinitionError('journal must be the path of a file, such as "runs.db", or a postgresql:// URL.')
    from toolbound._journal.sqlite import Sqlite

    return Store(Sqlite(name, create=create, read_only=read_only))


@contextmanager
def only_reading() -> Iterator[None]:
    """Make each store that is opened in the block read-only, also those that the application's code opens."""
    token = _only_reads.set(True)
    try:
        yield
    finally:
        _only_reads.reset(token)


@contextmanager
def readable(store: Store) -> Iterator[Store]:
    """A read-only store for the block. If its format is an older one, a private copy is migrated in its place."""
    with closing(store):
        if not _is_old(store):
            yield store
            return
        from toolbound._journal.sqlite import Sqlite

        with tempfile.TemporaryDirectory(prefix="toolbound-") as folder:
            path = Path(folder, "copy.db")
            path.touch(0o600)
            store.database.copy_unmigrated(path)
            store.close()
            with closing(Store(Sqlite(str(path), create=False))) as migrating:
                blocking(migrating.check())
            with closing(open_store(path, read_only=True)) as copy:
                yield copy


def _is_old(store: Store) -> bool:
    try:
        blocking(store.check())
    except OldFormat:
        return True
    return False
