"""A real redis-server on a free loopback port, which a test can kill, freeze and restart.

Import the `redis_server` fixture into a test module or conftest.py, or use `RedisServer` directly.
"""

import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.programs import require


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class RedisServer:
    """Keywords are redis.conf settings, with "_" for "-". The append-only file is on."""

    def __init__(self, folder, *, tls=False, **settings):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port = _free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._process = None
        self._settings = {
            "bind": "127.0.0.1",
            "dir": self.folder,
            "save": "",
            "appendonly": "yes",
            "logfile": self.folder / "redis.log",
            **({"port": 0, "tls_port": self.port} if tls else {"port": self.port}),
            **({"cluster_port": _free_port()} if "cluster_enabled" in settings else {}),
            **settings,
        }

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.kill()

    def start(self):
        log = self._settings["logfile"]
        log.write_text("")
        command = [require("redis-server")]
        for name, value in self._settings.items():
            command += [f"--{name.replace('_', '-')}", str(value)]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        deadline = time.monotonic() + 30
        while "ready to accept connections" not in log.read_text().lower():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"redis-server did not start:\n{log.read_text()}")
            time.sleep(0.005)

    def kill(self):
        """kill -9. The data folder stays, so `start` is a restart."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def client(self, **options):
        import redis

        return redis.Redis("127.0.0.1", self.port, decode_responses=True, **options)


@pytest.fixture
def redis_server(tmp_path):
    with RedisServer(tmp_path / "redis") as server:
        yield server
