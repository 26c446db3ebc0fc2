"""Runs device code in a process of its own. A CUDA fault poisons its process, so a failed worker is replaced."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from kvbench.errors import BadInput, summary
from kvbench.plugins import sandbox

MAX_TIMEOUT_SECONDS = (2**31 - 1) // 1000  # poll(2) takes milliseconds as an int32
BOOT = "from kvbench.bench.worker import serve; serve(*sys.argv[1:])"


class Crash(Exception):
    """The worker failed while it ran the code of `culprit`, or of no one in particular."""

    def __init__(self, reason: str, culprit: str | None = None, hung: bool = False, killed: bool = False) -> None:
        super().__init__(reason)
        self.culprit, self.hung, self.killed = culprit, hung, killed


class Worker:
    """`timeout` replaces every time limit that the worker sets itself. `environment` holds defaults for its own."""

    def __init__(self, timeout: float | None = None, **environment: str) -> None:
        self._process: subprocess.Popen | None = None
        self._environment = environment | os.environ
        self._timeout, self._scratch = timeout, tempfile.TemporaryDirectory(ignore_cleanup_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stop()
        self._scratch.cleanup()

    def call(self, function: str, *args: Any, blame: bool = False, timeout: float = 0) -> Any:
        """Call a function of kvbench by its dotted name. A `timeout` of 0 seconds means none.

        With `blame` it gets a last argument, a callback that says whose code runs next and how many seconds it has.
        """
        process, culprit, seconds = self._process or self._start(), None, timeout
        try:
            self._pipe.send((function, args, blame))
            while True:
                if seconds and not self._pipe.poll(limit := self._timeout or min(seconds, MAX_TIMEOUT_SECONDS)):
                    self._stop()
                    raise Crash(f"it hung: no answer in {limit:.0f} s", culprit, hung=True)
                kind, value = self._pipe.recv()
                if kind != "blame":
                    break
                culprit, seconds = value
        except (EOFError, ConnectionError):
            code = process.wait()
            self._stop()
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            raise Crash(
                f"the process died: {cause}", culprit, killed=-code in (signal.SIGKILL, signal.SIGTERM)
            ) from None
        if kind == "refused":
            raise BadInput(value)
        if kind == "failed":
            self._stop()
            raise Crash(value, culprit)
        return value

    def _start(self) -> subprocess.Popen:
        near, far = socket.socketpair()
        # What a kernel prints goes to stderr, so that stdout stays ours. Ctrl-C reaches only this process.
        program = f"import sys; sys.path[:] = {[*sys.path, str(Path(__file__).parents[2])]!r}\n" + BOOT
        with far:
            self._process = subprocess.Popen(
                [sys.executable, "-c", program, str(far.fileno()), self._scratch.name, str(os.getpid())],
                pass_fds=[far.fileno()], stdin=subprocess.DEVNULL, stdout=2, process_group=0, env=self._environment,
            )  # fmt: skip
        self._pipe = Connection(near.detach())
        return self._process

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.wait()
            self._pipe.close()


def serve(descriptor: str, scratch: str, parent: str) -> None:
    pipe, sandbox.scratch = Connection(int(descriptor)), scratch
    os.set_inheritable(pipe.fileno(), False)
    threading.Thread(target=_follow, args=(int(parent),), daemon=True).start()
    while True:
        try:
            function, args, blame = pipe.recv()
        except (EOFError, ConnectionError):
            return
        try:
            module, _, name = function.rpartition(".")
            extra = [lambda culprit, seconds=0: pipe.send(("blame", (culprit, seconds)))] if blame else []
            pipe.send(("done", getattr(import_module(f"kvbench.{module}"), name)(*args, *extra)))
        except Exception as error:
            # While someone's kernel runs, even a refusal is that kernel's failure.
            pipe.send(
                ("refused", str(error)) if isinstance(error, BadInput) and not blame else ("failed", summary(error))
            )


def _follow(parent: int) -> None:
    """A killed parent must not leave a process behind that holds the GPU."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
