"""What the run loop asks of a decomposition."""

from typing import Any, Protocol, TypeAlias, TypeVar

from tcompiler.algorithms.models.model import Model

M_co = TypeVar("M_co", bound=Model, covariant=True)

# One line of a history: plain numbers, flags and text. It has "fit", "loss" or both.
Record: TypeAlias = dict[str, Any]
# Arrays, plain values (integers of any size too), and lists and dicts of those, with text for keys.
# A checkpoint brings tuples back as lists.
State: TypeAlias = dict[str, Any]


class Driver(Protocol[M_co]):
    """A decomposition under way. The loop counts the steps, and stops at the caller's limit."""

    def step(self) -> Record:
        """Take one iteration or epoch. The loop adds its number and its seconds to the record."""

    def stopped(self) -> str | None:
        """Why no step should follow, such as "converged"; or None. It follows from the state."""

    def state(self) -> State:
        """All that later steps depend on, random generators included.

        It is taken before every step, and restored if Ctrl-C cuts that step short. So the step must
        not write to these arrays or lists: give a copy of whatever it updates in place.

        On ranks, a checkpoint gathers the distributed tensors, and takes all else from rank 0.
        """

    def restore(self, state: State) -> None:
        """Go on from `state`, to the same bits, whatever a half-finished step has left behind.

        From a checkpoint, every rank gets the same state, with plain arrays for distributed ones.
        """

    def model(self) -> M_co:
        """The best model so far; before any step, the start. The loop adds history and labels."""
