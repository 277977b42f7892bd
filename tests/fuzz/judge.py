"""Compares kernels in a child process, so that a crash or a hang is a finding like any other."""

import contextlib
import gc
import multiprocessing
import threading

from tests.fuzz.differential import Mismatch, compare

_PATIENCE_S = 180
_KERNELS_A_PROCESS = 300  # loaded code is never freed


def _serve(connection):
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            gc.freeze()  # or each collection looks at all earlier kernels
            connection.send(compare(*connection.recv()))


class Judge(threading.local):
    """`compare`, in a process of this thread's own."""

    left = 0

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()
        self.left = _KERNELS_A_PROCESS

    def __call__(self, *arguments):
        if not self.left:
            self._start()
        self.left -= 1
        self.connection.send(arguments)
        try:
            if self.connection.poll(_PATIENCE_S):
                return self.connection.recv()
            self.left = 0
            return Mismatch("", "hang", f"no answer in {_PATIENCE_S} s")
        except (EOFError, ConnectionError):
            self.left = 0
            self.process.join()
            return Mismatch("", "crash", f"exit code {self.process.exitcode}")
        finally:
            if not self.left:
                self.process.kill()
                self.process.join()
