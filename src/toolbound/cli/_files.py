"""Reading and replacing the user's files without ever losing one."""

import os
import shutil
import sys
import tempfile
from itertools import count
from pathlib import Path

from toolbound._core.errors import DefinitionError, ToolboundError
from toolbound.history._files.forms import MAX_BYTES, too_large
from toolbound.history._files.syntax import Unreadable


def read_bytes(name: str) -> bytes:
    """Read a file, or standard input for `-`. It stops just past the size limit."""
    try:
        if name == "-":
            return sys.stdin.buffer.read(MAX_BYTES + 1)
        if Path(name).stat().st_size > MAX_BYTES:
            raise too_large()
        with Path(name).open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Unreadable(str(error.strerror).lower()) from None


def back_up(path: Path) -> Path:
    """Copy a file to the first free name of `FILE.bak`, `FILE.bak.2` and so on."""
    names = (path.with_name(f"{path.name}.bak{f'.{n}' if n > 1 else ''}") for n in count(1))
    backup = next(name for name in names if not os.path.lexists(name))
    write_file(backup, path.read_bytes(), like=path)
    return backup


def require_room_for_page(path: Path) -> None:
    """Raise unless `write_file` can put an HTML page there, and would replace nothing but another."""
    try:
        if path.is_dir():
            raise DefinitionError(f"{path} cannot be written: is a directory.")
        if path.is_file() and path.suffix.lower() not in (".html", ".htm"):
            raise DefinitionError(f"{path} exists and is not an HTML file, so it is not replaced. Choose another name.")
        if path.is_file() or not path.exists():
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise ToolboundError(f"{path} cannot be written: {str(error.strerror).lower()}.") from None


def write_file(path: Path, data: bytes, *, like: Path | None = None, private: bool = False) -> None:
    """Write a file atomically. A new file gets the permissions of `like`, or else is private to its owner.

    With `private`, so is one that replaces another.
    """
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)
            return
        target = path.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".toolbound-") as folder:
            draft = Path(folder, target.name)
            draft.touch(0o600)
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if (model := target if target.exists() else like) and not private:
                shutil.copymode(model, draft)
            draft.replace(target)
    except OSError as error:
        raise ToolboundError(f"{path} cannot be written: {str(error.strerror).lower()}.") from None
