"""The processes that run a decomposition: the ranks of an MPI target, or this one alone."""

import contextlib
import secrets
from typing import TypeVar

from tcompiler.kernel.ranks import MPI, Target, running

T = TypeVar("T")


class Team:
    """All its methods are collective. Without ranks, they have nothing to do."""

    def __init__(self, target: Target | None) -> None:
        self.world = running(target) if isinstance(target, MPI) else None
        self.grid = target._grid if isinstance(target, MPI) else None
        self.size = self.world.size if self.world else 1
        # The one that writes files and messages.
        self.is_first = not (self.world and self.world.rank)

    def together(self, *call: object) -> contextlib.AbstractContextManager[None]:
        """A part that fails on all if it fails on one. `call` must be the same on all."""
        return self.world.together(*call, self.grid) if self.world else contextlib.nullcontext()

    def check_same(self, *facts: object) -> None:
        """Refuse the call unless these have the same `repr` on all."""
        if self.world:
            self.world.check_in(facts)

    def everyones(self, value: T) -> list[T]:
        """A small value from each."""
        return self.world.everyones(value) if self.world and self.size > 1 else [value]

    def agreed(self, value: T) -> T:
        """The first one's value, which may be large."""
        return self.world.broadcast(value) if self.world else value

    def seed(self, seed: int | None) -> int:
        """One that all have: the first one's, or for None, a fresh one."""
        return self.agreed(secrets.randbits(128) if seed is None else seed)
