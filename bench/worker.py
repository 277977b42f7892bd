"""Runs a peer in a process of its own: PyOMP and Taichi pin their dependencies, and PyOMP's compiler can crash.

The worker builds the same seeded problems, checks its own results, and runs only when it is given a turn.
Requests and replies are lines of JSON.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from bench import catalog, peers, race

PEERS = ["pyomp", "taichi"]


class Worker:
    """A reply raises `Missing` if the peer could not do what was asked."""

    def __init__(self, who: str, python: str) -> None:
        self.command = [python, "-m", __name__, who]
        self.process: subprocess.Popen[str] | None = None

    def send(self, *request: object) -> None:
        if not self.process:
            self.process = subprocess.Popen(
                self.command,
                cwd=peers.HERE.parent,
                env={**os.environ, "PYTHONWARNINGS": "ignore"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        print(json.dumps(request), file=self.process.stdin, flush=True)

    def receive(self) -> Any:
        if not (line := self.process.stdout.readline()):
            status = self.process.wait()
            self.close()
            raise peers.Missing(f"its process ended with status {status}")
        value, error = json.loads(line)
        if error:
            raise peers.Missing(error)
        return value

    def ask(self, *request: object) -> Any:
        self.send(*request)
        return self.receive()

    def close(self) -> None:
        if self.process:
            self.process.communicate()
            self.process = None


class Server:
    def __init__(self, who: str) -> None:
        self.who = who
        self.call: Callable[[], object] | None = None

    def version(self) -> str:
        try:
            return peers.load(self.who).version
        except peers.Missing as error:
            raise peers.Missing(f"{error}; name an interpreter that has it with --python") from None

    def prepare(self, name: str, scale: float) -> None:
        self.call = None  # frees the last problem
        self.call = peers.checked(self.who, name, *catalog.problem(name, scale))
        race.settle()

    def turn(self) -> float:
        return race.turn(self.call)


def serve(who: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Taichi prints a banner
    os.environ["TI_SKIP_VERSION_CHECK"] = "ON"  # or it contacts its vendor
    server = Server(who)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            reply = getattr(server, method)(*arguments), None
        except Exception as error:
            reply = None, (str(error).strip() or repr(error)).splitlines()[-1][:100]
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
