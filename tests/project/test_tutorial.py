"""Follows the tutorial as a reader would: saves its files, types its commands, and compares what they print."""

import doctest
import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import ROOT

# A fenced block, with the file that the sentence before it names.
BLOCK = re.compile(r"(?:(Save|Add)\sthis\s(?:as|to)\s`([\w.]+)`:\n\n)?^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def readers_environment():
    paths = [str(ROOT / path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(paths),
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_a_reader_sees_what_the_tutorial_shows(tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text("utf-8").replace("8000", str(free_port()))
    terminal = {"cwd": tmp_path, "env": readers_environment(), "encoding": "utf-8"}
    terminal |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    typed = 0
    with ExitStack() as running:
        for verb, name, language, text in BLOCK.findall(page):
            if name:
                with (tmp_path / name).open("w" if verb == "Save" else "a", encoding="utf-8") as file:
                    file.write(text)
                continue
            if language == "sh":
                assert "pip install" in text, "Only the installation is left to scripts/test-install."
                continue
            assert language == "console", f"The reader is not told what to do with:\n{text}"
            commands = re.findall(r"^\$ (.*)", text, re.MULTILINE)
            shown = re.sub(r"^\$ .*\n", "", text, flags=re.MULTILINE)
            if commands[0].startswith("toolbound serve"):
                server = running.enter_context(subprocess.Popen(["bash", "-c", f"exec {commands[0]}"], **terminal))
                running.callback(server.kill)
                printed = server.stdout.readline()
            else:
                done = subprocess.run(["bash", "-ec", "\n".join(commands)], timeout=120, **terminal)
                assert done.returncode == 0, done.stdout
                printed = done.stdout
            assert doctest.OutputChecker().check_output(shown.strip(), printed.strip(), doctest.ELLIPSIS), printed
            typed += len(commands)
    assert typed == page.count("\n$ ") > 0
    assert (tmp_path / "orders.txt").read_text().splitlines() == ["2 DEMO-001", "3 DEMO-001", "4 DEMO-001"]
