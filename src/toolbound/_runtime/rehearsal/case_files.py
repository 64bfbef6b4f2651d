"""A turn as a file that a person can read and edit, so that a bad run becomes a test. It is JSON, and masked."""

import os

from toolbound._runtime.rehearsal.turns import StoredTurn


def read_case(path: str | os.PathLike[str]) -> StoredTurn:
    raise NotImplementedError
