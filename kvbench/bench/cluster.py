"""A station on each GPU of a Ray cluster. It hands out whole cases, and only the driver writes results."""

import logging
import os
import secrets
import socket
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from kvbench.bench.station import Admit, Job, Rows, Station
from kvbench.bench.worker import Crash
from kvbench.errors import BadInput
from kvbench.results.table import Row

LOCAL = "local"
MOST_CPU_STATIONS = 8
PATIENCE = 300  # seconds to wait when no station is up
LOCAL_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this is what keeps Ray on the loopback address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",  # against this host's other users
}


class Lost(Exception):
    """A station's process or machine has gone."""


class Actor:
    def __init__(self, folder: str, timeout: float | None) -> None:
        with suppress(OSError):
            os.chdir(folder)  # plug-ins may be named by relative paths
        self.station = Station(timeout)

    def run(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Our own errors travel as values, because Ray wraps the ones that are raised."""
        try:
            return getattr(self.station, method)(*args, **kwargs)
        except (BadInput, Crash) as error:
            return error


def _connect(address: str) -> Any:
    if address == LOCAL:
        paths = os.pathsep.join([*filter(None, sys.path), str(Path(__file__).parents[2])])
        os.environ.update(LOCAL_SETTINGS, RAY_AUTH_TOKEN=secrets.token_hex(32), PYTHONPATH=paths)
    from unittest.mock import patch

    try:
        import ray
    except ImportError:
        raise BadInput("--ray needs Ray: pip install ray, or kvbench's extra [ray]") from None
    local: Any = dict(_node_ip_address="127.0.0.1", include_dashboard=False, object_store_memory=2**27)
    try:
        if port := (parts := urlsplit(f"//{address.removeprefix('ray://')}")).port:
            socket.create_connection((parts.hostname, port), 10).close()  # Ray would go on trying without a word
        # Even with its dashboard and statistics off, Ray's API server asks the clouds' metadata services where it is.
        # Nothing here needs that server, and no setting leaves it out.
        with patch("ray._private.node.Node.start_api_server"):
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **local if address == LOCAL else {})
    except (OSError, ValueError, RuntimeError) as error:
        raise BadInput(f"--ray {address}: {error}") from None
    return ray


class Cluster:
    def __init__(self, address: str, timeout: float | None = None) -> None:
        self._address = address
        self._timeout = timeout
        self._starting: dict[Any, Any] = {}  # by the future of its first answer
        self._up: list[Any] = []

    def __enter__(self) -> Self:
        self._ray = ray = _connect(self._address)
        resources = ray.cluster_resources()
        gpus = int(resources.get("GPU", 0))
        self._actor = ray.remote(num_cpus=int(not gpus), num_gpus=int(gpus > 0))(Actor)
        for _ in range(gpus or max(min(int(resources.get("CPU", 0)), MOST_CPU_STATIONS), 1)):
            self._hire()
        return self

    def __exit__(self, *error: object) -> None:
        self._ray.shutdown()

    def call(self, function: str, *args: Any, **options: Any) -> Any:
        """On any station."""
        for _ in range(2):
            while not self._up:
                self._wait([])
            with suppress(Lost):
                return self._call(self._up[0], function, *args, **options)
        raise Crash("two Ray workers in a row were lost")

    def each(self, jobs: Sequence[Job], admit: Admit) -> Iterator[tuple[Job, Row, Rows]]:
        """As they finish. A job whose station is lost runs once more, on another or on its replacement."""
        waiting, cards = deque((job, False) for job in jobs), dict[Any, Row]()
        running: dict[Any, tuple[Any, Job, bool]] = {}
        while waiting or running:
            busy = [actor for actor, _, _ in running.values()]
            for actor in (actor for actor in list(self._up) if waiting and actor not in busy):
                with suppress(Lost):
                    cards[actor] = cards.get(actor) or admit(partial(self._call, actor))
                    job, again = waiting.popleft()
                    running[actor.run.remote("measure", job)] = actor, job, again
            if (done := self._wait(list(running))) is not None:
                actor, job, again = running.pop(done)
                try:
                    yield job, cards[actor], self._result(actor, done)
                except Lost:
                    if again:
                        failed = {"status": "error", "reason": "its Ray worker was lost twice"}
                        yield job, cards[actor], dict.fromkeys(job.impls, failed)
                    else:
                        waiting.appendleft((job, True))

    def _hire(self) -> None:
        actor = self._actor.remote(os.getcwd(), self._timeout)
        self._starting[actor.run.remote("call", "bench.machine.describe")] = actor

    def _wait(self, running: list[Any]) -> Any:
        """The first of these to finish, or None if a station came up or failed to before that."""
        if not running and not self._starting:
            raise Crash("no Ray worker could start; each node needs kvbench installed")
        done, _ = self._ray.wait([*running, *self._starting], timeout=None if running else PATIENCE)
        if not done:
            raise Crash(f"Ray had no free device for {PATIENCE} s; the same command resumes")
        if (actor := self._starting.pop(done[0], None)) is None:
            return done[0]
        with suppress(Lost):
            self._result(actor, done[0])
            self._up.append(actor)
        return None

    def _call(self, actor: Any, function: str, *args: Any, **options: Any) -> Any:
        return self._result(actor, actor.run.remote("call", function, *args, **options))

    def _result(self, actor: Any, future: Any) -> Any:
        try:
            result = self._ray.get(future)
        except self._ray.exceptions.RayError:
            self._ray.kill(actor)
            if actor in self._up:
                self._up.remove(actor)
                self._hire()
            raise Lost from None
        if isinstance(result, Exception):
            raise result
        return result
