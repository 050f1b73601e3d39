"""Contractions by BLAS: one flattened product, a strided batch of them, or either on copies."""

import itertools
from collections.abc import Iterator

import numpy as np

from tcompiler.ir.expr import Access, type_of
from tcompiler.native.memory import CACHE_LINE
from tcompiler.planner import traffic
from tcompiler.planner.dense import strides
from tcompiler.planner.dense.candidate import Candidate, Cut, fused_steps
from tcompiler.planner.dense.forms import Form
from tcompiler.planner.dense.mapping import Blas, Contraction, Group
from tcompiler.planner.tensors import Tensor, row_major

_LARGEST = (1 << 31) - 1
# The library's own blocks, roughly.
_DEPTH_BLOCK, _EDGE = 256, 8
# Nanoseconds.
_CALL = 250.0
_LIMITING_THREADS = 3_000.0
_PACKED_ELEMENT = 0.25
_COPIED_ELEMENT = 0.8
_TRANSPOSED_ELEMENT = 2.0
_COPY_START = 5_000.0


def gemms(form: Form) -> Iterator[Candidate]:
    product, extents = form.product, form.problem.extents
    left, right = product.left, product.right
    if (
        not (isinstance(left, Access) and isinstance(right, Access) and form.is_bare)
        or product.chains
    ):
        return
    if type_of(left).kind not in "fc" or not (left.free & right.free).issuperset(product.depth):
        return
    rows, columns = (
        strides.by_stride(g, form.result_steps, extents) for g in (product.rows, product.columns)
    )
    for copied in ((), (left,), (right,), (left, right)):
        if not all(access.is_plain for access in copied) or (copied and left.name == right.name):
            continue
        depth = strides.by_stride(
            product.depth, form.steps(right if left in copied else left), extents
        )
        orders = {left: (*product.batch, *rows, *depth), right: (*product.batch, *depth, *columns)}
        tensors = {
            a: _in_order(form, a, orders[a]) if a in copied else form.problem.tensor(a)
            for a in orders
        }
        a, b = (strides.steps_of(access, tensors[access]) for access in (left, right))
        for m, n, k in itertools.product(
            _runs(rows, [form.result_steps, a], form),
            _runs(columns, [form.result_steps, b], form),
            _runs(depth, [a, b], form),
        ):
            flipped = [
                _transposed(*matrix, form)
                for matrix in ((a, m, k), (b, k, n), (form.result_steps, m, n))
            ]
            if None in flipped or flipped[2]:
                continue
            looped = tuple(index for index in depth if index not in k)
            batch = (*product.batch, *(i for i in (*rows, *columns) if i not in m + n))
            method = Blas(len(looped), (bool(flipped[0]), bool(flipped[1])))
            batch = strides.by_stride(batch, form.result_steps, extents)
            mapped = Contraction(left, right, batch, m, n, looped + k, method)
            yield _priced(form, mapped, k, tensors, copied)


def _in_order(form: Form, access: Access, order: Group) -> Tensor:
    tensor = form.problem.tensor(access)
    steps = dict(zip(order, row_major(tuple(form.problem.extents[i] for i in order)), strict=True))
    return Tensor(tensor.shape, tensor.dtype, tuple(steps[str(s)] for s in access.subscripts))


def _runs(group: Group, tensors: list[strides.Steps], form: Form) -> Iterator[Group]:
    """The longest parts of a group that both tensors can flatten."""
    while group:
        yield (run := strides.run_of(group, tensors, form.problem.extents))
        group = group[: -len(run)]


def _transposed(steps: strides.Steps, rows: Group, columns: Group, form: Form) -> bool | None:
    """Whether BLAS must take a matrix as transposed; None if it cannot take it at all."""
    down, across = steps[rows[-1]], steps[columns[-1]]
    if max(down, across, form.size(rows), form.size(columns)) > _LARGEST:
        return None
    if across == 1 and down >= form.size(columns):
        return False
    return True if down == 1 and across >= form.size(rows) else None


def _priced(
    form: Form,
    product: Contraction,
    flat: Group,
    tensors: dict[Access, Tensor],
    copied: tuple[Access, ...],
) -> Candidate:
    processor, extents = form.problem.setting.machine.processor, form.problem.extents
    m, n, k = map(form.size, (product.rows, product.columns, flat))
    calls = form.size(product.batch) * form.size(product.depth) // k
    block = {index: float(extents[index]) for index in (*product.rows, *product.columns, *flat)}

    def fetching(tensor: Tensor, steps: strides.Steps) -> float:
        run = strides.contiguous_bytes(steps, block, tensor.dtype.itemsize)
        return strides.element_price(processor, tensor, min(run, _DEPTH_BLOCK * 8))

    each = _PACKED_ELEMENT * type_of(product.left).itemsize / 8
    sides = [side for side in (product.left, product.right) if isinstance(side, Access)]
    left, right = (each + fetching(tensors[a], strides.steps_of(a, tensors[a])) for a in sides)
    left, right = calls * m * k * left, calls * k * n * right
    passes = -(-k // _DEPTH_BLOCK)
    storing = m * n * (passes + 1) * (each + fetching(form.result, form.result_steps))
    cells = (m + m % _EDGE / 2) * (n + n % _EDGE / 2) * k
    time = calls * (fused_steps(form, cells) + storing + _CALL) + left + right + _LIMITING_THREADS
    moved = calls * (m * k * -(-n // _DEPTH_BLOCK) + k * n + m * n * (2 * passes))
    for access in copied:
        size = traffic.tensor_bytes(tensors[access])
        time += _COPY_START + form.size(tuple(access.free)) * _COPIED_ELEMENT
        if tensors[access].strides.index(1) != np.argmin(
            np.abs(form.problem.tensor(access).strides)
        ):
            time += form.size(tuple(access.free)) * _TRANSPOSED_ELEMENT
        time += 3 * traffic.streamed(processor, 2 * size, size)
        moved += 2 * form.size(tuple(access.free))
    grain = CACHE_LINE // 4
    cuts = (
        Cut(product.batch),
        Cut(product.rows, grain, right + calls * _CALL),
        Cut(product.columns, grain, left + calls * _CALL),
    )
    copies = {access: tensors[access].strides for access in copied}
    return Candidate(form, product, time, cuts, traffic=moved, copies=copies)
