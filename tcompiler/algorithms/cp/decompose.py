"""`cp`: its arguments, and the run."""

import math
from typing import Any

import numpy as np

from tcompiler.algorithms.cp import starts
from tcompiler.algorithms.cp.als import Alternation
from tcompiler.algorithms.fitting.arguments import checked_rank, checked_seed
from tcompiler.algorithms.fitting.blocks import Blocks, is_sparse
from tcompiler.algorithms.fitting.data import Data, checked_data
from tcompiler.algorithms.fitting.digests import digest
from tcompiler.algorithms.fitting.loop import run
from tcompiler.algorithms.fitting.team import Team
from tcompiler.algorithms.models.cp import CPModel, starting_factors
from tcompiler.algorithms.targets import collective, host_and_device
from tcompiler.arguments import checked_choice, checked_count, checked_flag, checked_number
from tcompiler.errors import InvalidValue
from tcompiler.io.problems import PathName
from tcompiler.kernel.devices import Device
from tcompiler.kernel.ranks import Target
from tcompiler.kernel.targets import checked_target
from tcompiler.native.memory import Array, require
from tcompiler.records import replace
from tcompiler.storage.tensor import sparse

# A list of the observed cells is quicker than a dense mask, unless they are many and most of all.
_FEW_CELLS, _LISTED_SHARE = 1 << 21, 0.3
_SOLVER_MATRICES = 6


@collective
def cp(
    X: Any,
    rank: int,
    *,
    init: Any = "random",
    max_iters: int = 50,
    tol: float = 1e-4,
    seed: int | None = None,
    nonnegative: bool = False,
    mask: Any = None,
    progress: bool | None = None,
    checkpoint: PathName | None = None,
    target: Target | Device | None = None,
) -> CPModel:
    """Fit a sum of `rank` outer products to a dense or sparse tensor, by alternating least squares.

    `init` is "random", "svd", a list of factors or a model. The run ends when an iteration changes
    the fit by less than `tol`, or after `max_iters`. `mask` is true where `X` is observed.
    On the mesh, each MTTKRP runs there in float32, and the host updates the factors.
    """
    target, device = host_and_device(target)
    checked_target(target)
    max_iters = checked_count(max_iters, "max_iters", 0)
    tol, seed = checked_number(tol, "tol"), checked_seed(seed)
    nonnegative = checked_flag(nonnegative, "nonnegative")
    data = checked_data(
        X, mask, target=target, rounded_to=device._element if device else None, rescale=True
    )
    if device and data.mask is not None:
        raise InvalidValue(f"cp with a mask does not run on {device._called}; use the CPU")
    rank = checked_rank(rank, data.shape)
    require(8 * (len(data.shape) + _SOLVER_MATRICES) * rank**2, f"solving at rank {rank:,}")
    if isinstance(init, str):
        checked_choice(init, "init", ("random", "svd"))
    else:
        init = starting_factors(init, data.shape, rank, np.dtype(np.float64))
        _check_start(init, nonnegative)
    if (team := Team(target)).size > 1:
        given = init if isinstance(init, str) else [digest(factor, team) for factor in init]
        team.check_same(rank, given, tol, nonnegative)

    def start() -> Alternation:
        if not isinstance(init, str):
            factors = starts.given_factors(init, data)
        elif init == "svd":
            # This start is always the same, unless a seed says otherwise.
            factors = starts.singular_factors(data, rank, team.seed(seed or 0), nonnegative, target)
        else:
            factors = starts.random_factors(data.shape, rank, team.seed(seed))
        named = init if isinstance(init, str) else None
        return Alternation(
            _listed(data), factors, target, device, tol=tol, nonnegative=nonnegative, init=named
        )

    options = {"rank": rank, "init": init, "tol": tol, "seed": seed, "nonnegative": nonnegative}
    return run(
        start,
        data,
        name="cp",
        options=options,
        limit=max_iters,
        progress=progress,
        checkpoint=checkpoint,
    )


def _check_start(factors: list[Array], nonnegative: bool) -> None:
    for mode, factor in enumerate(factors):
        if nonnegative and factor.min() < 0:
            raise InvalidValue(
                f"nonnegative is set, and factor {mode} of init has a negative entry"
            )
        # The first factor is the first to be replaced.
        if mode and not factor.any():
            raise InvalidValue(f"factor {mode} of init is all zero, which no iteration can mend")


def _listed(data: Data) -> Data:
    """The data with a dense mask as a list of its observed cells, where that is better."""
    most = max(_FEW_CELLS, _LISTED_SHARE * math.prod(data.shape))
    if data.mask is None or is_sparse(data.mask) or data.observed > most:
        return data
    blocks = Blocks(data.mask, data.target)
    cells, tensor = np.nonzero(blocks.of(data.mask)), data.tensor
    if not data.is_sparse:
        tensor = blocks.whole(sparse(cells, blocks.of(tensor)[cells], blocks.extents))
    return replace(data, tensor=tensor, mask=blocks.whole(sparse(cells, 1.0, blocks.extents)))
