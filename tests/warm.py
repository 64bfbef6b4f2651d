"""A stand-in for the `python` command that starts in milliseconds, where importing the SDK takes seconds.

The command is a small relay. It hands its arguments, environment, folder and streams to a server that has done the
imports, which forks a process for the program. Signals go on to that process, and its end is the relay's end.

Use `sys.executable` where a test is about imports, Python's shutdown, the process's id or group, or `kill -9`.
"""

import marshal
import os
import signal
import socket
import sys
from functools import cache

IMPORTED = [
    "anthropic.resources",
    "anyio._backends._asyncio",
    "genai_prices.data",
    "httpcore2",
    "jsonschema_rs",
    "mcp.server.mcpserver",
    "rich.markdown",
    "toolbound._journal.sqlite",
    "toolbound._model.direct",
    "toolbound._model.sdk",
    "toolbound.cli",
    "toolbound.mcp",
    "toolbound.openapi",
    "toolbound.service",
    "toolbound.testing",
    "typer.rich_utils",
    "uvicorn.protocols.http.httptools_impl",
]
# These would come too late for a process that has started, so a program that sets one gets a new interpreter.
_READ_AT_START = ("PYTHON", "LC_ALL", "LANG", "LD_")
_ENVIRONMENT = {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_START)}
_ENVIRONMENT.pop("PYTHONDONTWRITEBYTECODE", None)
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@cache
def warm_python():
    """The path of the command. It takes `-m module`, `-c code` or a script, and no other flag."""
    import atexit
    import shlex
    import shutil
    import subprocess
    import tempfile
    from pathlib import Path

    folder = Path(tempfile.mkdtemp(dir="/tmp"))  # The path of a socket must be short.
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := str(folder / "socket"))
        listener.listen(64)
        # It ends when its standard input does, and so with this process.
        server = subprocess.Popen(
            [sys.executable, __file__, "serve", str(listener.fileno())],
            pass_fds=[listener.fileno()],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env=_ENVIRONMENT,
            cwd=folder,
        )
    atexit.register(shutil.rmtree, folder)
    atexit.register(server.communicate)
    command = folder / "python"
    command.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", __file__, address])} "$@"\n')
    command.chmod(0o700)
    return str(command)


def _relay(address, args):
    signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    line = socket.socket(socket.AF_UNIX)
    line.connect(address)
    socket.send_fds(line, [b"."], [0, 1, 2])
    line.sendall(marshal.dumps((args, dict(os.environ), os.getcwd())))  # noqa: PTH109 (pathlib is slow to import)
    answers = line.makefile("rb")
    pid = marshal.load(answers)
    for number in _PASSED_ON:
        signal.signal(number, lambda number, _: os.kill(pid, number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _PASSED_ON)
    # Only the program holds the streams now, so that closing one has its effect.
    os.closerange(0, 3)
    status = marshal.load(answers)
    if status < 0:
        if status != -signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


def _serve(listener):
    """Returns only in a new process, with the arguments of its program."""
    import gc
    import importlib
    import select
    from contextlib import suppress

    gc.disable()
    for name in IMPORTED:
        with suppress(ImportError):
            importlib.import_module(name)
    gc.freeze()
    gc.enable()
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        with listener.accept()[0] as line:
            if os.fork() == 0:
                listener.close()
                streams = socket.recv_fds(line, 1, 3)[1]
                with line.makefile("rb") as request:
                    args, environment, folder = marshal.load(request)
                if pid := os.fork():
                    _watch(pid, line, streams)
                _settle_in(streams, args, environment, folder)
                return args
    os._exit(0)


def _watch(pid, line, streams):
    """Tells the relay how the program ended, or kills the program if the relay is killed."""
    import threading
    from contextlib import suppress

    def kill_with_relay():
        with suppress(OSError):
            line.recv(1)
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)

    try:
        for stream in streams:
            os.close(stream)
        threading.Thread(target=kill_with_relay).start()
        line.sendall(marshal.dumps(pid))
        line.sendall(marshal.dumps(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
    finally:
        os._exit(0)


def _settle_in(streams, args, environment, folder):
    import tempfile

    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    if any(name.startswith(_READ_AT_START) and os.environ.get(name) != value for name, value in environment.items()):
        os.execve(sys.executable, [sys.executable, *args], environment)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    # Python chose their buffering, and whether they can seek, for the files that they were before.
    for number, name in enumerate(["stdin", "stdout", "stderr"]):
        old, by_line = getattr(sys, name), number == 2 or os.isatty(number)
        options = {"encoding": old.encoding, "errors": old.errors, "newline": "\n", "closefd": False}
        new = os.fdopen(number, old.mode, 1 if by_line else -1, **options)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def _run(first, *rest):
    import runpy
    from pathlib import Path
    from types import ModuleType

    if first == "-m":
        sys.path[0], sys.argv = str(Path.cwd()), list(rest)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.path[0], sys.argv = "", [first, *rest[1:]]
        sys.modules["__main__"] = main = ModuleType("__main__")
        exec(rest[0], vars(main))
    else:
        sys.path[0], sys.argv = str(Path(first).resolve().parent), [first, *rest]
        runpy.run_path(first, run_name="__main__")


def _run_and_leave(args):
    """Threads and exit handlers get their turn. Taking every module apart would cost more than most programs do."""
    import atexit
    import threading

    try:
        _run(*args)
        status = 0
    except SystemExit as stop:
        if not isinstance(status := stop.code or 0, int):
            raise
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        _run_and_leave(_serve(socket.socket(fileno=int(sys.argv[2]))))
    else:
        _relay(sys.argv[1], sys.argv[2:])
