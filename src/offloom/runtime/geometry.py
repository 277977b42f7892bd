"""How many teams and threads a launch gets."""

from typing import NamedTuple

from offloom.plugins.base import Backend, Function
from offloom.runtime.settings import settings

MAX_TEAMS = 1 << 20
_DEFAULT_THREADS = 256
_WAVES = 8  # teams for each that fits at once, so that the hardware can even out uneven iterations
_SMALL_WORK = 30_000  # simple instructions; less is done before a second thread could help
_CHUNKS_PER_WORKER = 32


class Request(NamedTuple):
    """The levels that a construct opens, and what its clauses ask of them."""

    has_teams: bool
    has_threads: bool
    num_teams: int | None = None
    num_threads: int | None = None
    thread_limit: int | None = None

    @property
    def is_serial(self) -> bool:
        """Whether the program can count on one thread running every iteration, in order."""
        one_team = not self.has_teams or self.num_teams == 1
        return one_team and (not self.has_threads or 1 in (self.num_threads, self.thread_limit))


class Geometry(NamedTuple):
    teams: int
    threads: int


def decide(
    backend: Backend, function: Function, request: Request, trips: int | None, reduces: bool
) -> Geometry:
    """Clauses come before the environment, and both are clamped to what the kernel can have."""
    chosen, info = settings(), backend.info
    teams = (request.num_teams or chosen.num_teams) if request.has_teams else 1
    limit = request.thread_limit or (chosen.teams_thread_limit if request.has_teams else None)
    if not request.has_threads:
        threads = 1
    elif info.kind == "host":
        threads = request.num_threads or max(1, info.compute_units // (teams or 1))
    else:
        threads = request.num_threads or limit or _default_threads(backend, teams, trips)
    threads = min(threads, limit or threads, function.max_threads)
    if teams is None and info.kind == "host":
        teams = max(1, info.compute_units // threads)
    elif teams is None:
        teams = backend.resident_teams(function, threads) * (1 if reduces else _WAVES)
        teams = teams if trips is None else min(teams, -(-trips // threads))
    return Geometry(max(1, min(teams, MAX_TEAMS)), threads)


def _default_threads(backend: Backend, teams: int | None, trips: int | None) -> int:
    """A short loop gets small teams, so that it still spreads over the whole device."""
    threads = backend.info.max_threads if teams == 1 else _DEFAULT_THREADS
    while trips is not None and threads > 64 and threads * (teams or backend.info.compute_units) >= 2 * trips:
        threads //= 2
    return threads


def share(backend: Backend, geometry: Geometry, trips: int | None, cost: float, most: int) -> tuple[int, int]:
    """On the CPU: how many system threads play the teams' threads, and in how many chunks."""
    workers = min(geometry.teams * geometry.threads, backend.info.compute_units, most)
    if trips is None:
        return workers, workers * _CHUNKS_PER_WORKER if workers > 1 else 1
    if workers == 1 or trips < 2 or trips * cost < 2 * _SMALL_WORK:
        return 1, 1
    chunks = int(min(trips, trips * cost / _SMALL_WORK, workers * _CHUNKS_PER_WORKER))
    workers = min(workers, chunks)
    return workers, chunks - chunks % workers
