"""Real PostgreSQL, PgBouncer and Temporal on loopback. scripts/test-cluster installs them."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
from serving import until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Postgres:
    def __init__(self, *settings, copy_of=None):
        """With `copy_of`, it is a base backup of that server, and has not started."""
        self.folder, self.port, self._settings = Path(tempfile.mkdtemp()), free_port(), settings
        # PostgreSQL refuses to run as root.
        self._user = "postgres" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self.folder, self._user)
        if copy_of:
            self._run("pg_basebackup", "--dbname", copy_of.url, "--checkpoint=fast", "--no-sync")
        else:
            self._run("initdb", "--auth=trust", "--username=toolbound", "--encoding=UTF8", "--no-sync")
            self.start()

    def _run(self, program, *words):
        command = [Path(os.environ["POSTGRES_BIN"], program), "--pgdata", self.folder / "data", *words]
        subprocess.run(command, user=self._user, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)

    @property
    def url(self):
        return f"postgresql://toolbound@127.0.0.1:{self.port}/postgres"

    @property
    def pid(self):
        return int((self.folder / "data" / "postmaster.pid").read_text().split()[0])

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self.folder} -N 300" + "".join(f" -c {s}" for s in self._settings)
        self._run("pg_ctl", "start", "--log", self.folder / "log", "--options", options)

    def stop(self, mode="immediate"):
        """By default, as a crash would."""
        self._run("pg_ctl", "stop", f"--mode={mode}")

    def start_as(self, kind, *settings):
        """Starts a base backup. `kind` is "recovery" or "standby"."""
        (self.folder / "data" / f"{kind}.signal").touch()
        self._settings += settings
        self.start()

    def promote(self):
        self._run("pg_ctl", "promote")

    def new_journal(self):
        url, schema = self.url, f"s{uuid.uuid4().hex}"
        with psycopg.connect(url) as connection:
            connection.execute(f"CREATE SCHEMA {schema}")
        return f"{url}?options=-csearch_path%3D{schema}"

    def drop_idle_connections(self):
        """Agents that tests leave open would otherwise use up the server's connections."""
        with psycopg.connect(self.url) as connection:
            connection.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE state = 'idle'")

    def new_database(self, encoding="UTF8", **defaults):
        url, name = f"postgresql://toolbound@127.0.0.1:{self.port}", f"d{uuid.uuid4().hex}"
        with psycopg.connect(f"{url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING '{encoding}' LOCALE 'C'")
            for setting, value in defaults.items():
                connection.execute(f"ALTER DATABASE {name} SET {setting} = '{value}'")
        return f"{url}/{name}"

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if (self.folder / "data" / "postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self.folder)


def client(program, *words, stdin=None):
    """Runs one of PostgreSQL's client programs, and returns what it wrote."""
    command = [Path(os.environ["POSTGRES_BIN"], program), *words]
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, check=True).stdout


class _InFront:
    """Stands between a client and a `Postgres`."""

    def __init__(self, postgres, port):
        self.postgres, self.port = postgres, port

    def to(self, url):
        return url.replace(f":{self.postgres.port}/", f":{self.port}/")

    def __enter__(self):
        return self


class PgBouncer(_InFront):
    """In transaction mode, with so few connections that they keep changing hands."""

    def __init__(self, postgres):
        super().__init__(postgres, free_port())
        settings = postgres.folder / f"pgbouncer-{self.port}.ini"
        settings.write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=toolbound\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\nauth_type = any\n"
            "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
        )
        settings.chmod(0o644)
        command = [os.environ.get("PGBOUNCER_BIN", "/usr/sbin/pgbouncer"), "--quiet", settings]
        self._process = subprocess.Popen(command, user=postgres._user)
        until(self._listens)

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()


class Relay(_InFront):
    """Passes bytes on, until it is told to keep connections open and say nothing.

    Attributes:
        is_silent: New connections get no answer either.
        on_request: Sees what a client sends. If it returns true, that arrives, and is the last that the connection
            carries in either direction.
    """

    def __init__(self, postgres):
        self._listener = socket.create_server(("127.0.0.1", 0))
        super().__init__(postgres, self._listener.getsockname()[1])
        self.is_silent, self.on_request = False, lambda data: False
        self._sockets, self._muted = [self._listener], set()
        threading.Thread(target=self._accept, daemon=True).start()

    def mute_open_connections(self):
        self._muted.update(self._sockets)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self.postgres.port))
                self._sockets += [client, server]
                for ends in (client, server, True), (server, client, False):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target, is_request):
        with suppress(OSError):
            while data := source.recv(65536):
                if self.is_silent or source in self._muted:
                    return
                if is_request and self.on_request(data):
                    self._muted.update([source, target])
                target.sendall(data)

    def __exit__(self, *exception):
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()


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

    @contextmanager
    def paused(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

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
