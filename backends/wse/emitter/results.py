"""Where the values of a result lie in the tensor that users see."""

import math

import numpy as np

from tcompiler.native.memory import Array, require
from tcompiler.planner.mesh.plan import MeshPlan
from tcompiler.planner.mesh.staging import Result


def coordinates_of(plan: MeshPlan, result: Result) -> Array | None:
    """A row for each mode and a column for each value; None if the values are a dense array's."""
    pattern, shape = plan.patterns.get(result.name), result.shape
    if not shape or (pattern is None and not result.sparse):
        return None
    rows, listed = (pattern.count, pattern.columns) if pattern else (1, {})
    block = [1 if mode in listed else extent for mode, extent in enumerate(shape)]
    count = rows * math.prod(block)
    require(16 * len(shape) * count, f"listing {count:,} coordinates")
    found = np.empty((len(shape), rows, math.prod(block)), np.int64)
    found[...] = np.indices(block).reshape(len(shape), 1, -1)
    for mode, column in listed.items():
        found[mode] = column[:, None]
    return found.reshape(len(shape), count)
