"""The host's part of a program: it packs operands, copies them in, launches, and assembles.

It multiplies no values. A tensor is a flat array of float32: a dense one in C order, and a sparse
one in the order in which it stores its entries.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

# A position with this among its terms is padding.
PADDING = -(1 << 56)
# How partial results are combined. The terms of a product are never apart.
FOLDS: dict[str | None, Any] = {"sum": np.add, "max": np.maximum, "min": np.minimum}


@dataclass
class Term:
    """`table[round, y, x]` is for a PE in a round of dimension number `dimension`, if any.

    An axis of length one serves all PEs along it.
    """

    dimension: int | None
    table: Any


@dataclass
class Piece:
    """An array on each PE: the elements of `tensor` at every sum of one number from each term.

    With no `tensor`, its one term is the words themselves. A copy can start at its `pointer`. It
    is stale when the round of dimension number `level` changes, or that of an earlier one. Level
    -1 is stale on each call, and -2 only on the first.
    """

    tensor: str | None
    terms: list[Term]
    level: int = -1
    pointer: str | None = None


@dataclass
class Copy:
    """Pieces that lie end to end, on the PEs of a block at the corner of the rectangle."""

    width: int
    height: int
    pieces: list[Piece]


@dataclass
class Stage:
    """Its result, `tensor`, starts as `size` times `start`. With no `function`, it stays so."""

    tensor: str
    size: int
    start: float
    fold: str | None
    function: str | None
    rounds: list[int]
    inputs: list[Copy]
    outputs: list[Copy]
    stays: bool


def run_stage(
    device: Any, options: Mapping[str, Any], stage: Stage, tensors: Mapping[str, Any], again: bool
) -> Any:
    """The stage's result. `options` are those of a copy. `again` is for any call but the first."""
    # Partial sums are added in double precision.
    result = np.full(stage.size, stage.start, np.float64 if stage.fold == "sum" else np.float32)
    before = None
    for now in itertools.product(*map(range, stage.rounds)) if stage.function else ():
        stale = -1 if again and stage.stays else -2
        if before is not None:
            stale = next(level for level in range(len(now)) if now[level] != before[level])
        before = now
        for copy in stage.inputs:
            if pieces := [piece for piece in copy.pieces if piece.level >= stale]:
                words = np.concatenate([_words(p, copy, now, tensors) for p in pieces], axis=2)
                block = 0, 0, copy.width, copy.height, words.shape[2]
                device.memcpy_h2d(
                    device.get_id(pieces[0].pointer), words.ravel(), *block, **options
                )
        device.launch(stage.function, nonblock=False)
        for copy in stage.outputs:
            positions = _positions(copy.pieces[0], copy, now)
            values = np.zeros(positions.size, np.float32)
            block = 0, 0, copy.width, copy.height, positions.shape[2]
            device.memcpy_d2h(values, device.get_id(copy.pieces[0].pointer), *block, **options)
            real = positions.ravel() >= 0
            positions, values = positions.ravel()[real], values[real]
            if stage.fold in FOLDS:
                FOLDS[stage.fold].at(result, positions, values.astype(result.dtype))
            else:
                result[positions] = values
    return result.astype(np.float32, copy=False)


def _positions(piece: Piece, copy: Copy, now: tuple[int, ...]) -> Any:
    sums = np.zeros((copy.height, copy.width, 1), np.int64)
    for term in piece.terms:
        table = term.table[0 if term.dimension is None else now[term.dimension]]
        sums = (sums[..., None] + table[:, :, None, :]).reshape(copy.height, copy.width, -1)
    return sums


def _words(piece: Piece, copy: Copy, now: tuple[int, ...], tensors: Mapping[str, Any]) -> Any:
    positions = _positions(piece, copy, now)
    if piece.tensor is None:
        return positions.astype(np.uint32)
    values, real = np.zeros(positions.shape, np.float32), positions >= 0
    values[real] = tensors[piece.tensor][positions[real]]
    return values.view(np.uint32)
