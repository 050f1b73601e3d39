"""The copies that the ranks of a group have of the same factor rows."""

import numpy as np

from tcompiler.algorithms.gcp.factors import Factors
from tcompiler.algorithms.gcp.partition import MPIPartition
from tcompiler.backends.mpi.world import Message
from tcompiler.native.memory import Array, allocate


class Replicas:
    """Messages about the shared rows of one `block`, made once and used at every step."""

    def __init__(self, team: MPIPartition, block: Factors) -> None:
        self._world = team.world
        # This rank's rows, with room for each other member's version of them.
        self._shares: list[tuple[Array, list[Array]]] = []
        self._own: list[Message] = []
        self._theirs: list[Message] = []
        self._versions: list[Message] = []
        for matrix, owners in zip(block.matrices, team.owners, strict=True):
            own, peers = matrix[owners[team.rank]], [p for p in owners if p != team.rank]
            versions = [allocate(own.shape, own.dtype, "shared rows") for _ in peers]
            self._shares += [(own, versions)] * bool(peers)
            self._own += [(peer, own) for peer in peers]
            self._theirs += [(peer, matrix[owners[peer]]) for peer in peers]
            self._versions += zip(peers, versions, strict=True)

    def add_up(self) -> None:
        """Reduce-scatter: each owner's rows become the sum of all copies."""
        self._world.exchange([(self._theirs, self._versions)])
        with np.errstate(all="ignore"):
            for own, versions in self._shares:
                for version in versions:
                    own += version

    def clear_others(self) -> None:
        """Zero the rows that this rank does not own."""
        for _, rows in self._theirs:
            rows.fill(0)

    def spread(self) -> None:
        """All-gather: every copy becomes that of its owner."""
        self._world.exchange([(self._own, self._theirs)])

    def average(self) -> None:
        self.add_up()
        for own, versions in self._shares:
            own /= 1 + len(versions)
        self.spread()
