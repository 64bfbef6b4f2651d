"""Locks that stay when the process reads the journal's files by other means.

SQLite uses POSIX locks, and a process loses all of those on a file when it closes any descriptor of that file, as
`shutil.copy` does. Another process would then take itself for the only user, and delete the write-ahead log. Linux
and macOS also have locks that belong to one descriptor and conflict with SQLite's, so we hold those beside them.
"""

import os
import sqlite3
import struct
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from toolbound._journal.at_fork import watch_forks

# The bytes that SQLite locks, as a start and a length. They are part of its file format.
_EXCLUSIVE = 2**30, 512
_SHARED = 2**30 + 2, 510
_INDEX_IN_USE = 128, 1
# This byte is our own write lock. SQLite's write lock is lost if the process copies the -shm file during a transaction.
_WRITING = 2**30 + 512, 1
_WHOLE_FILE = 0, 0
_READ, _WRITE, _UNLOCK = range(3)
_TEST, _TAKE, _WAIT_FOR = range(3)


class _System(NamedTuple):
    """A system's numbers for our commands and kinds, and its `struct flock`. Many builds of Python lack the names."""

    commands: tuple[int, int, int]
    kinds: tuple[int, int, int]
    flock: struct.Struct
    has_kind_first: bool


_SYSTEMS = {
    "linux": _System((36, 37, 38), (0, 1, 2), struct.Struct("hhqqi4x"), has_kind_first=True),
    "darwin": _System((92, 90, 91), (1, 3, 2), struct.Struct("qqihh"), has_kind_first=False),
}
_SYSTEM = _SYSTEMS.get(sys.platform)
AVAILABLE = _SYSTEM is not None


def _lock(descriptor: int, kind: int, span: tuple[int, int], command: int = _TAKE) -> bytes:
    """Lock a byte range, or raise `BlockingIOError` if it is taken. Returns the system's answer."""
    import fcntl

    assert _SYSTEM
    return fcntl.fcntl(descriptor, _SYSTEM.commands[command], _request(_SYSTEM, kind, span))


@cache
def _request(system: _System, kind: int, span: tuple[int, int]) -> bytes:
    how, where = (system.kinds[kind], os.SEEK_SET), (*span, 0)
    return system.flock.pack(*(how + where if system.has_kind_first else where + how))


def _is_unlocked(descriptor: int) -> bool:
    assert _SYSTEM
    answer = _SYSTEM.flock.unpack(_lock(descriptor, _WRITE, _WHOLE_FILE, _TEST))
    return bool(answer[0 if _SYSTEM.has_kind_first else 3] == _SYSTEM.kinds[_UNLOCK])


def hold_exclusively(path: Path) -> int | None:
    """Lock one of our own files, so that SQLite finds it busy. Returns the descriptor, or None if that fails."""
    if not AVAILABLE:
        return None
    descriptor = os.open(path, os.O_RDWR)
    try:
        _lock(descriptor, _WRITE, _EXCLUSIVE, _WAIT_FOR)
    except OSError:
        os.close(descriptor)
        return None
    return descriptor


class _Spares:
    """Descriptors that we no longer need but keep open, because closing one drops this process's SQLite locks."""

    def __init__(self) -> None:
        self._descriptors: set[int] = set()
        # The lock is reentrant because the garbage collector can call into this class at any moment.
        self._lock = threading.RLock()

    def open(self, path: Path) -> int:
        wanted = path.stat()
        with self._lock:
            for descriptor in list(self._descriptors):
                if os.path.samestat(os.fstat(descriptor), wanted):
                    self._descriptors.remove(descriptor)
                    return descriptor
        return os.open(path, os.O_RDWR)

    def add(self, descriptor: int) -> None:
        with suppress(OSError):
            _lock(descriptor, _UNLOCK, _WHOLE_FILE)
        self._descriptors.add(descriptor)

    def close_unused(self) -> None:
        with self._lock:
            for descriptor in list(self._descriptors):
                with suppress(OSError):
                    if _is_unlocked(descriptor):
                        self._descriptors.remove(descriptor)
                        os.close(descriptor)

    def before_fork(self) -> None:
        """Nothing to do: each journal releases its own locks before a fork."""

    def after_fork(self, *, in_child: bool) -> None:
        # Close the child's copies. Otherwise the child would share any lock that the parent later takes on them.
        if in_child:
            self._lock = threading.RLock()
            while self._descriptors:
                os.close(self._descriptors.pop())


_spares = _Spares()
close_unused = _spares.close_unused


def prepare_for_forks() -> None:
    watch_forks(_spares)


class WalLock:
    """Locks that show that a connection has the journal open. Does nothing on systems without such locks."""

    def __init__(self) -> None:
        self._descriptors: list[int] = []

    @property
    def is_held(self) -> bool:
        return bool(self._descriptors)

    def hold(self, path: Path) -> None:
        """Take the locks. The connection must already have read from the journal, in WAL mode."""
        close_unused()
        try:
            for file, span in [(path, _SHARED), (Path(f"{path}-shm"), _INDEX_IN_USE)] if AVAILABLE else []:
                self._descriptors.append(_spares.open(file))
                _lock(self._descriptors[-1], _READ, span)
        except OSError as error:
            self.release()
            if isinstance(error, BlockingIOError):
                raise

    def begin_writing(self) -> None:
        """Take the write lock. Raises `BlockingIOError` if another connection has it."""
        for descriptor in self._descriptors[:1]:
            _lock(descriptor, _WRITE, _WRITING)

    def end_writing(self) -> None:
        for descriptor in self._descriptors[:1]:
            _lock(descriptor, _UNLOCK, _WRITING)

    def release(self) -> None:
        """Release the locks.

        Call this before closing the connection, or SQLite will think that the log is still in use.
        """
        while self._descriptors:
            _spares.add(self._descriptors.pop())


class OwnerLock:
    """A process shows that it is alive by holding a lock on a small file beside the journal.

    The system drops that lock when the process dies and keeps it while the process is merely frozen, so no timeout has
    to guess. The locks are SQLite's own, or ones that it respects, since those work on every system.
    """

    def __init__(self, path: Path) -> None:
        path.touch(0o600)
        unlock: Callable[[], None]
        if (descriptor := hold_exclusively(path)) is not None:
            unlock = partial(os.close, descriptor)
        else:
            connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
            unlock = connection.close
        self._unlock = unlock
        self._remove = weakref.finalize(self, _remove, path, unlock)
        # At exit a run may still be at work, so `Leases` decides.
        self._remove.atexit = False

    def close(self) -> None:
        self._remove()

    def leave_to_parent(self) -> None:
        """Close a forked child's copy of the lock, so that the child does not make a dead parent look alive."""
        self._remove.detach()
        self._unlock()


def _remove(path: Path, unlock: Callable[[], None]) -> None:
    unlock()
    with suppress(OSError):
        path.unlink()


def is_locked(path: Path) -> bool:
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", timeout=0, uri=True)) as probe:
            probe.execute("SELECT count(*) FROM sqlite_master")
    except sqlite3.OperationalError:
        # The file is locked or unreadable. If it exists, assume that its process is alive.
        return path.exists()
    return False
