"""The tensor power method, with several starts and deflation."""

import math
from typing import Any

import numpy as np

from tcompiler.algorithms.fitting import loop
from tcompiler.algorithms.fitting.arguments import checked_rank, checked_seed
from tcompiler.algorithms.fitting.data import Data, checked_data
from tcompiler.algorithms.fitting.driver import Record, State
from tcompiler.algorithms.fitting.team import Team
from tcompiler.algorithms.fitting.values import gathered
from tcompiler.algorithms.models.cp import CPModel
from tcompiler.algorithms.targets import collective, host_and_device, kept_on
from tcompiler.algorithms.tucker.programs import Programs, subscripts
from tcompiler.algorithms.tucker.vectors import inner, mixed, noise, plus_mixed
from tcompiler.arguments import checked_count, checked_flag, checked_number
from tcompiler.errors import InvalidValue
from tcompiler.io.problems import PathName
from tcompiler.kernel.devices import Device
from tcompiler.kernel.ranks import Target
from tcompiler.kernel.targets import checked_target
from tcompiler.native.blas import serially
from tcompiler.native.memory import Array, require
from tcompiler.storage.symmetric import SymmetricTensor, packed_of

_ROUNDINGS = 32
_MOST_STARTS = 4096


@collective
def power_method(
    X: Any,
    rank: int = 1,
    *,
    symmetric: bool | None = None,
    starts: int = 16,
    max_iters: int = 200,
    tol: float = 1e-8,
    seed: int | None = None,
    progress: bool | None = None,
    checkpoint: PathName | None = None,
    target: Target | Device | None = None,
) -> CPModel:
    """`rank` terms of rank one, each the best found for what the earlier ones leave of `X`.

    If `symmetric`, which by default is whether `X` is, a term is a weight times a power of one
    eigenvector. Each term is the best of its random `starts`, after at most `max_iters` iterations.
    On the mesh, each product with `X` runs there, and all the work is in float32.
    """
    target, device = host_and_device(target)
    dtype = device._element if device else None
    run, seed, tol = (
        Programs(checked_target(target), device=device),
        checked_seed(seed),
        checked_number(tol, "tol"),
    )
    starts = checked_count(starts, "starts", most=_MOST_STARTS)
    iterations = checked_count(max_iters, "max_iters")
    symmetric = None if symmetric is None else checked_flag(symmetric, "symmetric")
    if isinstance(X, SymmetricTensor) and X.ndim > 1:
        # The unique entries stand for the tensor in checks and checkpoints.
        data = checked_data(
            packed_of(X).reshape(-1), target=target, least_modes=1, rounded_to=dtype
        )
        tensor, norm = X, math.sqrt(run.once.squared_norm(X))
    else:
        data = checked_data(X, target=target, rescale=True, rounded_to=dtype)
        tensor, norm = kept_on(device, data.tensor), data.norm
    rank = checked_rank(rank, tensor.shape)
    require(4 * starts * sum(tensor.shape) * data.dtype.itemsize, f"{starts:,} starts")
    if symmetric is not False:
        found = _is_symmetric(run, tensor, data)
        if symmetric and not found:
            raise InvalidValue(
                f"X, of shape {tensor.shape}, is not symmetric; leave out symmetric=True"
            )
        symmetric = found
    options = {
        "rank": rank,
        "symmetric": symmetric,
        "starts": starts,
        "max_iters": iterations,
        "tol": tol,
        "seed": seed,
    }
    drawn = options | {"seed": Team(target).seed(seed)}
    return loop.run(
        lambda: _Deflation(run, tensor, data, norm, drawn),
        data,
        name="power_method",
        options=options,
        limit=rank,
        unit="component",
        progress=progress,
        checkpoint=checkpoint,
    )


def _times_others(run: Programs, tensor: Any, mode: int, blocks: list[Any]) -> Any:
    """For each column, the tensor times that column of every other mode's block."""
    others = {f"V{n}": block for n, block in enumerate(blocks) if n != mode}
    product = " * ".join(f"{name}[i{name[1:]},s]" for name in others)
    return run.over_data(
        f"Y[i{mode},s] = X[{subscripts(len(blocks))}] * {product}", X=tensor, **others
    )


def _dots(run: Programs, A: Any, B: Any) -> Array:
    return gathered(run("Y[s] = A[i,s] * B[i,s]", A=A, B=B)).astype(np.float64)


def _is_symmetric(run: Programs, tensor: Any, data: Data) -> bool:
    """Whether a product with arbitrary vectors survives a swap and a rotation of them."""
    if isinstance(tensor, SymmetricTensor) or len(set(tensor.shape)) > 1:
        return isinstance(tensor, SymmetricTensor)
    order, extent = tensor.ndim, tensor.shape[0]
    vectors = noise((extent, order), data.dtype, 0) * math.sqrt(extent)
    orders = np.array([range(order), [1, 0, *range(2, order)], [*range(1, order), 0]])
    blocks = [vectors.take(columns, axis=1) for columns in orders.T]
    values = _dots(run.once, _times_others(run.once, tensor, 0, blocks), blocks[0])
    return bool(np.ptp(values) <= np.finfo(data.dtype).eps ** 0.7 * data.norm)


class _Deflation:
    """A step finds one term. Those found are taken off each product, and never off the tensor.

    The starts are the columns of one block. Weights are those of the tensor over its norm.
    """

    def __init__(
        self, run: Programs, tensor: Any, data: Data, norm: float, options: dict[str, Any]
    ) -> None:
        self.run, self.tensor, self.dtype, self.norm = run, tensor, data.dtype, norm
        self.scale, dtype = data.scale, data.dtype
        self.starts, self.iterations = options["starts"], options["max_iters"]
        self.rounding = _ROUNDINGS * float(np.finfo(dtype).eps)
        self.tol = options["tol"] and max(options["tol"], self.rounding)
        self.symmetric, self.order = options["symmetric"], len(tensor.shape)
        self.extents = tensor.shape[:1] if self.symmetric else tensor.shape
        self.generator = np.random.default_rng(options["seed"])
        self.weights, self.found = np.zeros(options["rank"]), 0
        self.factors = [np.zeros((extent, options["rank"]), dtype) for extent in self.extents]

    def step(self) -> Record:
        values, blocks, iterations = serially(self._iterated)
        best = int(np.abs(values).argmax())
        # A negative weight can become a vector's sign, unless that sign is taken an even time.
        sign = -1 if values[best] < 0 and (self.order % 2 or not self.symmetric) else 1
        place = np.zeros((self.starts, len(self.weights)))
        place[best, self.found] = 1
        self.factors = [
            plus_mixed(self.run, factor, block, place if mode else sign * place)
            for mode, (factor, block) in enumerate(zip(self.factors, blocks, strict=True))
        ]
        self.weights = self.weights + sign * values[best] * place[best]
        self.found += 1
        return {"fit": self._fit(), "iterations": iterations}

    def _iterated(self) -> tuple[Array, list[Any], int]:
        blocks = [self._start(extent) for extent in self.extents]
        # The least shift keeps a vector whose product vanishes.
        shifts = np.full(self.starts, 1e3 * np.finfo(self.dtype).tiny ** 0.5)
        errors, before = np.full((len(blocks), self.starts), np.inf), None
        for done in range(self.iterations + 1):
            for mode, block in enumerate(blocks):
                image = self._image(mode, blocks)
                values = _dots(self.run, image, block)
                off = self._combined(image, np.ones(self.starts), block, -values)
                errors[mode] = np.sqrt(_dots(self.run, off, off))
                if mode == 0 and (done == self.iterations or self._settled(values, errors)):
                    return values, blocks, done
                if self.symmetric and before:
                    # With a shift that is large enough, the value grows at each step.
                    fell = np.abs(values) <= np.abs(before[0]) * (1 + self.rounding)
                    fell &= errors[0] >= before[1] * (1 - self.rounding**0.5)
                    shifts = np.where(
                        fell, np.minimum(2 * shifts + np.abs(values) / 4, self.order), shifts
                    )
                before = values, errors[0].copy()
                signs = np.where(values < 0, -1, 1)
                blocks[mode] = self._unit(self._combined(image, signs, block, shifts))
        raise AssertionError

    def _settled(self, values: Array, errors: Array) -> bool:
        """The best start must be accurate, and the others only enough to show that they lose."""
        sizes = np.abs(values)
        allowed = np.where(sizes == sizes.max(), self.tol, self.tol**0.25) * sizes
        floor = self.rounding * np.abs(self.weights).max() * bool(self.tol)
        return bool((errors <= allowed + floor).all())

    def _start(self, extent: int) -> Any:
        drawn = self.generator.standard_normal((extent, self.starts), self.dtype)
        # Data that are mostly positive have a term that such starts find at once.
        drawn[:, 3::4] = np.abs(drawn[:, 3::4])
        return self._unit(drawn)

    def _image(self, mode: int, blocks: list[Any]) -> Any:
        run, copies = self.run, self.order if self.symmetric else 1
        image = _times_others(run, self.tensor, mode, blocks * copies)
        image = mixed(run, image, np.eye(self.starts) / self.norm)
        if not self.found:
            return image
        overlaps = [inner(run, *pair) for pair in zip(self.factors, blocks, strict=True)] * copies
        others = np.prod(overlaps[:mode] + overlaps[mode + 1 :], axis=0)
        return plus_mixed(run, image, self.factors[mode], -self.weights[:, None] * others)

    def _combined(self, A: Any, a: Array, B: Any, b: Array) -> Any:
        source = "Y[i,s] = a[s] * A[i,s] + b[s] * B[i,s]"
        return self.run(source, A=A, a=a.astype(self.dtype), B=B, b=b.astype(self.dtype))

    def _unit(self, block: Any) -> Any:
        scales = 1 / np.sqrt(_dots(self.run, block, block))
        return self._combined(block, scales, block, np.zeros_like(scales))

    def _fit(self) -> float:
        return 1 - math.sqrt(max(1 - float(np.square(self.weights).sum()), 0))

    def stopped(self) -> str | None:
        return "finished" if self.found == len(self.weights) else None

    def state(self) -> State:
        return {
            "weights": self.weights,
            "factors": self.factors,
            "found": self.found,
            "generator": self.generator.bit_generator.state,
        }

    def restore(self, state: State) -> None:
        self.weights, self.factors, self.found = state["weights"], state["factors"], state["found"]
        self.generator.bit_generator.state = state["generator"]

    def model(self) -> CPModel:
        factors = self.factors * (self.order if self.symmetric else 1)
        # Data that were scaled and rounded for a device may have weights past float32's range.
        dtype = np.float64 if self.run.device else self.dtype
        weights = (self.weights * self.norm * self.scale).astype(dtype)
        return CPModel(weights, [gathered(factor).copy() for factor in factors], fit=self._fit())
