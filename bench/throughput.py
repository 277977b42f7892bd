"""Races each kernel among offloom's variants and the peers."""

import functools
from collections.abc import Iterator

from bench import catalog, peers, race, worker
from bench.check import WrongResult

YARDSTICKS = {"gcc", "numba"}  # each has a target of its own, so it runs every round


class Field:
    """Those of the wanted contestants that can run here."""

    def __init__(self, wanted: list[str], python: str) -> None:
        self.workers = {who: worker.Worker(who, python) for who in wanted if who in worker.PEERS}
        self.versions: dict[str, str] = {}
        self.left_out: list[str] = []
        for who in wanted:
            try:
                remote = self.workers.get(who)
                self.versions[who] = remote.ask("version") if remote else peers.load(who).version
            except peers.Missing as error:
                self.left_out.append(f"{who} is left out: {error}")

    def close(self) -> None:
        for remote in self.workers.values():
            remote.close()

    def times(self, names: list[str], rounds: int, scale: float) -> Iterator[tuple[str, dict[str, float]]]:
        """For each kernel, each contestant's best time in seconds."""
        for name in names:
            yield name, self._race(name, rounds, scale)

    def _race(self, name: str, rounds: int, scale: float) -> dict[str, float]:
        workers = {who: remote for who, remote in self.workers.items() if who in self.versions}
        for remote in workers.values():
            remote.send("prepare", name, scale)  # they compile while we do
        arrays, reference = catalog.problem(name, scale)
        turns: dict[str, race.Turn] = {}
        for who in sorted(self.versions, key=workers.__contains__):
            try:
                if who in workers:
                    workers[who].receive()
                    turns[who] = functools.partial(workers[who].ask, "turn")
                else:
                    turns[who] = functools.partial(race.turn, peers.checked(who, name, arrays, reference))
            except (peers.Missing, WrongResult) as error:
                if who in peers.OURS:
                    raise
                self.left_out.append(f"{who} is left out of {name}: {error}")
        return race.race(turns, rounds, frozenset(turns.keys() & (peers.RIVALS.keys() - YARDSTICKS)))
