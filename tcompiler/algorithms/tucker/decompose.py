"""`tucker`, and the checks of its arguments."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tcompiler.algorithms.fitting import loop
from tcompiler.algorithms.fitting.arguments import checked_factors, checked_seed
from tcompiler.algorithms.fitting.data import Data, checked_data
from tcompiler.algorithms.fitting.team import Team
from tcompiler.algorithms.models.tucker import TuckerModel
from tcompiler.algorithms.modes import checked_mode
from tcompiler.algorithms.targets import collective
from tcompiler.algorithms.tucker.hooi import HOOI
from tcompiler.algorithms.tucker.nonnegative import NonNegative
from tcompiler.algorithms.tucker.programs import Programs
from tcompiler.arguments import checked_choice, checked_count, checked_flag, checked_number
from tcompiler.errors import InvalidValue, OutOfMemory, counted
from tcompiler.io.problems import PathName
from tcompiler.kernel.ranks import Target
from tcompiler.kernel.targets import checked_target
from tcompiler.native.memory import Array, require
from tcompiler.native.sizes import format_bytes

# Past this, a dense core that keeps several modes of a sparse tensor whole is taken for a mistake.
_LARGEST_WHOLE_CORE = 1 << 30
_CORE_COPIES, _FACTOR_COPIES = 3, 4


@collective
def tucker(
    X: Any,
    ranks: int | Iterable[int],
    *,
    modes: int | Iterable[int] | None = None,
    init: Any = "svd",
    max_iters: int = 50,
    tol: float = 1e-4,
    seed: int | None = None,
    nonnegative: bool = False,
    progress: bool | None = None,
    checkpoint: PathName | None = None,
    target: Target | None = None,
) -> TuckerModel:
    """A small core, times a factor along each of `modes`, that is near the dense or sparse `X`.

    `ranks` has a rank for each of `modes`, or is one for all. The factors are orthonormal, unless
    they and the core are `nonnegative`. `init` is "svd", "random", a Tucker model or a list of
    factors; "svd" with `max_iters=0` gives the higher-order SVD. The run ends when the fit changes
    by less than `tol`.
    """
    run, team = Programs(checked_target(target)), Team(target)
    limit, tol = checked_count(max_iters, "max_iters", 0), checked_number(tol, "tol")
    seed, nonnegative = checked_seed(seed), checked_flag(nonnegative, "nonnegative")
    dtype = np.dtype(np.float64) if nonnegative else None
    data = checked_data(X, target=target, dtype=dtype, rescale=True)
    by_mode = _checked_ranks(ranks, _checked_modes(modes, len(data.shape)), data)
    if isinstance(init, str):
        init = checked_choice(init, "init", ("svd", "random"))
        start = _random(data, by_mode, team.seed(seed), nonnegative) if init == "random" else {}
    else:
        start = team.agreed(_given(init, data, by_mode, nonnegative))
    options = {
        "ranks": [*by_mode.values()],
        "modes": [*by_mode],
        "init": init if isinstance(init, str) else [start.get(mode) for mode in by_mode],
        "tol": tol,
        "seed": seed,
        "nonnegative": nonnegative,
    }
    return loop.run(
        lambda: (NonNegative if nonnegative else HOOI)(run, data, by_mode, tol, start),
        data,
        name="tucker",
        options=options,
        limit=limit,
        progress=progress,
        checkpoint=checkpoint,
    )


def _checked_modes(modes: Any, order: int) -> list[int]:
    given = range(order) if modes is None else modes if np.iterable(modes) else [modes]
    checked = [checked_mode(mode, order, "X") for mode in given]
    if not checked:
        raise InvalidValue("modes is empty; name the modes to reduce, or leave it out for all")
    if len(set(checked)) < len(checked):
        raise InvalidValue(f"modes names mode {max(checked, key=checked.count)} twice")
    return checked


def _checked_ranks(ranks: Any, modes: list[int], data: Data) -> dict[int, int]:
    listed = np.iterable(ranks) and not isinstance(ranks, str)
    given = [*ranks] if listed else [ranks] * len(modes)
    if len(given) != len(modes):
        raise InvalidValue(
            f"ranks has {counted(len(given), 'entry')}, for {counted(len(modes), 'reduced mode')}"
        )
    shape, by_mode = data.shape, {}
    for mode, rank in zip(modes, given, strict=True):
        by_mode[mode] = checked_count(rank, f"the rank of mode {mode}")
        if by_mode[mode] > shape[mode]:
            raise InvalidValue(f"the rank of mode {mode} is {rank}, above its extent {shape[mode]}")
    core = tuple(by_mode.get(mode, extent) for mode, extent in enumerate(shape))
    core_bytes = math.prod(core) * data.dtype.itemsize
    if data.is_sparse and len(shape) - len(modes) > 1 and core_bytes > _LARGEST_WHOLE_CORE:
        raise OutOfMemory(
            f"the core is dense, and with shape {core} it needs {format_bytes(core_bytes)}; "
            f"the limit is {format_bytes(_LARGEST_WHOLE_CORE)} where several modes of a sparse "
            "tensor are kept whole, so reduce more of them"
        )
    factor_bytes = sum(shape[mode] * rank for mode, rank in by_mode.items()) * data.dtype.itemsize
    require(
        _CORE_COPIES * core_bytes + _FACTOR_COPIES * factor_bytes,
        f"a model of shape {shape} with a core of shape {core}",
    )
    return by_mode


def _random(data: Data, ranks: Mapping[int, int], seed: int, nonnegative: bool) -> dict[int, Array]:
    generator = np.random.default_rng(seed)

    def draw(shape: tuple[int, int], dtype: Any) -> Any:
        # Uniform columns would be nearly parallel, and the fit would stall.
        return generator.standard_normal(shape, dtype) ** (4 if nonnegative else 1)

    return {
        n: draw((data.shape[n], r), data.dtype) / data.shape[n] ** 0.5 for n, r in ranks.items()
    }


def _given(init: Any, data: Data, ranks: Mapping[int, int], nonnegative: bool) -> dict[int, Array]:
    """A factor that is None is left to the higher-order SVD."""
    if isinstance(init, TuckerModel) and init.modes != tuple(ranks):
        raise InvalidValue(f"init reduces the modes {init.modes}, not {tuple(ranks)}")
    if isinstance(init, tuple) and len(init) == 2 and isinstance(init[1], list):
        # A core and factors, as TensorLy gives them.
        init = init[1]
    factors = getattr(init, "factor_matrices", getattr(init, "factors", init))
    shapes = [(data.shape[mode], rank) for mode, rank in ranks.items()]
    missing = []
    if np.iterable(factors) and len(factors := [*factors]) == len(shapes):
        missing = [mode for mode, factor in zip(ranks, factors, strict=True) if factor is None]
        factors = [np.zeros(s) if f is None else f for f, s in zip(factors, shapes, strict=True)]
    start = {}
    for n, (mode, U) in enumerate(
        zip(ranks, checked_factors(factors, shapes, data.dtype), strict=True)
    ):
        if mode in missing:
            continue
        if nonnegative and U.min() < 0:
            raise InvalidValue(f"factor {n} of init has negative entries, and nonnegative is set")
        # The scale of a start means nothing, and could overflow.
        start[mode] = U / (np.abs(U).max() or 1) / len(U) ** 0.5
    return start
