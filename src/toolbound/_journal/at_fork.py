"""Notifies journals of a fork. A child must not use its parent's connections, and holds none of its leases."""

import os
import threading
import weakref
from functools import cache, partial
from typing import Protocol


class ForkWatcher(Protocol):
    def before_fork(self) -> None: ...
    def after_fork(self, *, in_child: bool) -> None: ...


_watchers: weakref.WeakSet[ForkWatcher] = weakref.WeakSet()
_told: list[ForkWatcher] = []
_forking = threading.Lock()


def watch_forks(watcher: ForkWatcher) -> None:
    with _forking:
        _register()
        _watchers.add(watcher)


@cache
def _register() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=_before, after_in_parent=partial(_after, False), after_in_child=partial(_after, True)
        )


def _before() -> None:
    _forking.acquire()
    for watcher in list(_watchers):
        watcher.before_fork()
        _told.append(watcher)


def _after(in_child: bool) -> None:
    while _told:
        _told.pop().after_fork(in_child=in_child)
    _forking.release()
