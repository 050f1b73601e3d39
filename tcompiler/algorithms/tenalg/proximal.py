"""The proximal operators: of the 1-norm, of the nuclear norm, and of orthonormality."""

from typing import Any

from tcompiler.algorithms.fitting.values import gathered
from tcompiler.algorithms.modes import access, indices_for
from tcompiler.algorithms.targets import admitted, collective
from tcompiler.algorithms.tenalg.runner import Runner
from tcompiler.algorithms.tenalg.svd import FullSVD
from tcompiler.errors import InvalidType, InvalidValue, counted
from tcompiler.kernel.kernel import cached_kernel
from tcompiler.kernel.ranks import Target


@collective
def soft_thresholding(tensor: Any, threshold: Any, *, target: Target | None = None) -> Any:
    """`sign(tensor) * max(abs(tensor) - threshold, 0)`. A sparse tensor keeps its pattern.

    `threshold` is a number, or an array that broadcasts to the tensor's shape.
    """
    X, t = admitted("tensor", tensor, target), _threshold(threshold, target)
    indices = indices_for(len(X.shape))
    x = access("tensor", indices)
    if X.dtype.kind not in "fc":
        x = f"(1.0 * {x})"
    by = "t" if isinstance(t, float) else access("t", _broadcast(t.shape, X.shape, indices))
    source = f"{access('Y', indices)} = sign({x}) * max(abs({x}) - {by}, 0)"
    return cached_kernel(source, target)(tensor=X, t=t)


@collective
def svd_thresholding(matrix: Any, threshold: Any, *, target: Target | None = None) -> Any:
    """The dense matrix whose singular values are those of `matrix`, soft-thresholded.

    `threshold` is a number, or one for each singular value, from the largest down.
    """
    M, mode = _matrix(matrix, target)
    t, count = _threshold(threshold, target), M.shape[mode]
    if not isinstance(t, float) and (t := gathered(t)).shape not in ((1,), (count,)):
        raise InvalidValue(f"threshold has shape {t.shape}, for {counted(count, 'singular value')}")
    return FullSVD(Runner(target), M, (mode,), "matrix").thresholded(t)


@collective
def procrustes(matrix: Any, *, target: Target | None = None) -> Any:
    """The nearest matrix with orthonormal columns, or rows if it is wide: `U @ Vh` of the SVD."""
    M, mode = _matrix(matrix, target)
    rows = FullSVD(Runner(target), M, (mode,), "matrix")
    return rows.finished(rows.polar_factor())


def _matrix(matrix: Any, target: Target | None) -> tuple[Any, int]:
    """The operand, and its shorter mode."""
    M = admitted("matrix", matrix, target)
    if len(M.shape) != 2:
        raise InvalidValue(f"matrix must have two modes, and it has shape {M.shape}")
    return M, int(M.shape[1] < M.shape[0])


def _threshold(threshold: Any, target: Target | None) -> Any:
    """A tensor, or a Python number, which does not widen single precision."""
    t: Any = admitted("threshold", threshold, target)
    if t.dtype.kind == "c":
        raise InvalidType(f"threshold must be real, not {t.dtype}")
    if not t.shape:
        least = t = float(t)
    elif 0 in t.shape:
        return t
    else:
        indices = indices_for(len(t.shape))
        source = f"least = {access('min', indices)}({access('t', indices)})"
        least = float(cached_kernel(source, target)(t=t))
    if not least >= 0:
        raise InvalidValue(f"threshold must be zero or more, not {least}")
    return t


def _broadcast(shape: tuple[int, ...], whole: tuple[int, ...], indices: list[str]) -> list[str]:
    """The subscripts of a threshold that is repeated along its missing modes and those of one."""
    ends = list(zip(shape[::-1], whole[::-1], indices[::-1], strict=False))[::-1]
    if len(shape) > len(whole) or any(own not in (1, extent) for own, extent, _ in ends):
        raise InvalidValue(f"threshold has shape {shape}, which does not broadcast to {whole}")
    return [index if own == extent else "0" for own, extent, index in ends]
