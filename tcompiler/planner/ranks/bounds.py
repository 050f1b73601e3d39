"""The fewest words that some rank must send, for a product of dense tensors."""

import math
from collections import defaultdict
from collections.abc import Mapping

from tcompiler.ir.expr import Access, Cast, accesses
from tcompiler.ir.rewrites import as_product, is_product
from tcompiler.planner.assignments import Assignment
from tcompiler.planner.exponents import least_exponents
from tcompiler.planner.ranks.stages import Held
from tcompiler.storage.statistics import count_cells


def least_words(step: Assignment, held: Mapping[str, Held], ranks: int) -> float:
    """If the ranks share the innermost products evenly, and do each of them whole.

    A rank's share of the products must touch so many elements, by the Hölder-Brascamp-Lieb
    inequality. What it does not own of them moves. Zero where that does not apply.
    """
    if not is_product(step.expr) or not all(step.extents.values()):
        return 0.0
    factors = [factor.expr for factor in as_product(step.expr).factors if factor.expr.free]
    if not all(isinstance(f.arg if isinstance(f, Cast) else f, Access) for f in factors):
        return 0.0
    reads = [*dict.fromkeys(access for factor in factors for access in accesses(factor))]
    tensors = [held[access.name].tensor for access in reads]
    everything = [step.target, *reads]
    if len(reads) < 2 or not all(access.is_plain for access in everything):
        return 0.0
    if any(tensor.varying_modes is not None or tensor.packed for tensor in tensors):
        return 0.0
    # One element serves every access to its tensor.
    exponents, owned = defaultdict[str, float](float), dict[str, float]()
    for access, exponent in zip(
        everything, least_exponents([a.free for a in everything]), strict=True
    ):
        exponents[access.name] += float(exponent)
        place = held.get(access.name)
        shared_out = bool(place.grid or place.yet if place else step.shape)
        cells = count_cells(step.extents[index] for index in access.free)
        owned[access.name] = cells / (ranks if shared_out else 1)
    points = frozenset[str]().union(*(access.free for access in everything))
    logs = [math.log(step.extents[index]) for index in points] + [-math.log(ranks)]
    logs += [-s * math.log(s) for s in exponents.values() if s]
    total = sum(exponents.values())
    touched = total * math.exp(min(math.fsum(logs) / total, 700))
    # Down to a whole number, or rounding could lift it over a grid that attains it.
    return max((touched - sum(owned.values())) // 1, 0.0)
