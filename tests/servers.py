"""Real PostgreSQL and Temporal on loopback. scripts/test-cluster installs them."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg
from serving import until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Postgres:
    def __init__(self):
        self.folder, self.port = Path(tempfile.mkdtemp()), free_port()
        # PostgreSQL refuses to run as root.
        self._user = "postgres" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self.folder, self._user)
        self._run("initdb", "--auth=trust", "--username=toolbound", "--encoding=UTF8", "--no-sync")
        self.start()

    def _run(self, program, *words):
        command = [Path(os.environ["POSTGRES_BIN"], program), "--pgdata", self.folder / "data", *words]
        subprocess.run(command, user=self._user, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self.folder} -N 300"
        self._run("pg_ctl", "start", "--log", self.folder / "log", "--options", options)

    def stop(self):
        """As a crash would."""
        self._run("pg_ctl", "stop", "--mode=immediate")

    def new_journal(self):
        url, schema = f"postgresql://toolbound@127.0.0.1:{self.port}/postgres", f"s{uuid.uuid4().hex}"
        with psycopg.connect(url) as connection:
            connection.execute(f"CREATE SCHEMA {schema}")
        return f"{url}?options=-csearch_path%3D{schema}"

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()
        shutil.rmtree(self.folder)


class Temporal:
    def __init__(self):
        self.folder, self.port = Path(tempfile.mkdtemp()), free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.start()

    def start(self):
        words = [
            "server",
            "start-dev",
            "--headless",
            "--ip",
            "127.0.0.1",
            "--port",
            self.port,
            "-f",
            self.folder / "db",
        ]
        words += ["--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=OFF"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen([os.environ["TEMPORAL_BIN"], *map(str, words)], **quiet)
        until(lambda: self.ask("operator", "namespace", "describe", "-n", "default").returncode == 0)

    def ask(self, *words):
        return subprocess.run(
            [os.environ["TEMPORAL_BIN"], *words, "--address", self.address], capture_output=True, text=True
        )

    def stop(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()
        shutil.rmtree(self.folder)
