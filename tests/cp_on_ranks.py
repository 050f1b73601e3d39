"""What the ranks of the shared MPI job run for the tests of CP."""

import signal
from unittest import mock

from on_ranks import scattered

import tcompiler as tc
from tcompiler.algorithms.cp.als import Alternation


def fit(comm, X, rank, options, distributed=True):
    target = tc.MPI(comm)
    if distributed:
        X = scattered(target, X)
        if "mask" in options:
            # On other cuts than those of X.
            options = options | {
                "mask": scattered(tc.MPI(comm, (1, 1, comm.size)), options["mask"])
            }
    return tc.cp(X, rank, target=target, **options)


def refusal(comm, arguments, changes):
    """The message, when the last rank alone has the changes."""
    try:
        tc.cp(**arguments | (changes if comm.rank == comm.size - 1 else {}), target=tc.MPI(comm))
    except tc.Error as error:
        return str(error)
    return "accepted"


def on_the_cpu(comm, X):
    try:
        tc.cp(scattered(tc.MPI(comm), X), 1)
    except tc.Error as error:
        return str(error)
    return "accepted"


def interrupted(comm, X, rank, options):
    """Ctrl-C reaches the last rank alone, in the second iteration."""
    step = Alternation.step

    def pressing(self):
        if self.state()["iterations"] == 1 and comm.rank == comm.size - 1:
            signal.raise_signal(signal.SIGINT)
        return step(self)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with mock.patch.object(Alternation, "step", pressing):
            return fit(comm, X, rank, options)
    finally:
        signal.signal(signal.SIGINT, before)
