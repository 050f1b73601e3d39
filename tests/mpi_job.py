"""One real MPI job that many tests share. A test names a function, and some ranks run it."""

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
import traceback
from multiprocessing import Pipe
from pathlib import Path

MOST_RANKS = 6
_PATIENCE = 240


def mpiexec(ranks):
    """The start of a command line."""
    program = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    assert program, "the tests need mpiexec; install tcompiler[mpich]"
    return [program, "-n", str(ranks)]


class Job:
    """It starts with the first call, and again after one that hung."""

    def __init__(self, ranks=MOST_RANKS):
        self._ranks, self._process = ranks, None

    def __call__(self, ranks, function, *arguments):
        """What `function(comm, *arguments)` returns on each rank. It must be importable."""
        if self._process is None:
            self._pipe, theirs = Pipe()
            self._process = subprocess.Popen(
                [*mpiexec(self._ranks), sys.executable, __file__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            theirs.close()
        try:
            self._pipe.send_bytes(pickle.dumps((ranks, function, arguments)))
            assert self._pipe.poll(_PATIENCE), f"{function.__name__} hung"
            outcomes = self._pipe.recv()
        except BaseException:
            self.close(signal.SIGTERM)
            raise
        for rank, (failure, _) in enumerate(outcomes):
            assert not failure, f"on rank {rank} of {ranks}:\n{failure}"
        return [result for _, result in outcomes]

    def close(self, stop=None):
        if process := self._process:
            self._process = None
            with contextlib.suppress(OSError):
                os.killpg(process.pid, stop) if stop else self._pipe.send_bytes(b"")
            self._pipe.close()
            process.wait(60)


def _serve(descriptor):
    from multiprocessing.connection import Connection

    from mpi4py import MPI

    def meet():
        """MPI's own waiting spins, and there are more ranks than cores."""
        request = world.Ibarrier()
        while not request.Test():
            time.sleep(0.002)

    world = MPI.COMM_WORLD
    pipe = Connection(descriptor) if world.rank == 0 else None
    comms = {n: world.Split(int(world.rank >= n)) for n in range(1, world.size + 1)}
    while True:
        message = None
        # The job also ends if the tests are killed.
        with contextlib.suppress(EOFError, OSError):
            message = pipe and pipe.recv_bytes()
        meet()
        if not (message := world.bcast(message)):
            return
        outcome = None
        try:
            ranks, function, arguments = pickle.loads(message)
            if world.rank < ranks:
                outcome = None, function(comms[ranks], *arguments)
        except BaseException:
            outcome = traceback.format_exc(), None
        meet()
        outcomes = world.gather(outcome)
        if pipe:
            with contextlib.suppress(OSError):
                pipe.send([outcome for outcome in outcomes if outcome])


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
