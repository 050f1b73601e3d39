"""The host's part of a program: it packs operands, copies them in, launches, and assembles.

It multiplies no values. A tensor is a flat array of float32: a dense one in C order, and a sparse
one in the order in which it stores its entries.
"""

from __future__ import annotations

import argparse
import itertools
import json
import sys
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from cerebras.sdk.runtime.sdkruntimepybind import MemcpyDataType, MemcpyOrder, SdkRuntime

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


def restored(data, arrays):
    """A stage from schedule.json, whose tables are in data.npz."""

    def piece(fields):
        terms = [Term(term["dimension"], arrays[term["table"]]) for term in fields["terms"]]
        return Piece(**{**fields, "terms": terms})

    def copies(listed):
        return [Copy(c["width"], c["height"], [*map(piece, c["pieces"])]) for c in listed]

    changes = {"inputs": copies(data["inputs"]), "outputs": copies(data["outputs"])}
    return Stage(**{**data, **changes, "start": float(data["start"])})


def replace_operand(text, shapes, tensors):
    name, _, path = text.partition("=")
    if name not in shapes:
        sys.exit(f"{name} cannot be replaced; these can: {', '.join(shapes) or 'none'}")
    try:
        values = np.load(path).astype(np.float32, casting="same_kind")
    except (OSError, EOFError, ValueError, TypeError, AttributeError) as error:
        sys.exit(f"{path} is not a .npy file of real numbers: {error}")
    if list(values.shape) != shapes[name]:
        sys.exit(f"{path} has shape {values.shape}, and {name} needs {tuple(shapes[name])}")
    tensors[name] = values.ravel()


def agrees(values, expected):
    """Within single precision's rounding of long sums, by the largest expected value."""
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(values, expected, rtol=1e-3, atol=1e-3 * scale, equal_nan=True)


def main():
    parser = argparse.ArgumentParser(description="Runs the program, and writes results.npz.")
    parser.add_argument("--name", default="out", help="the compiler's output folder")
    parser.add_argument("--cmaddr", help="the address of a real system")
    parser.add_argument("operands", nargs="*", metavar="NAME=FILE.npy", help="other values")
    arguments = parser.parse_args()
    here = Path(__file__).resolve().parent
    schedule = json.loads((here / "schedule.json").read_text("utf-8"))
    arrays = np.load(here / "data.npz")
    tensors = {name: arrays[key] for name, key in schedule["tensors"].items()}
    for text in arguments.operands:
        replace_operand(text, schedule["shapes"], tensors)

    options = {
        "streaming": False,
        "data_type": MemcpyDataType.MEMCPY_32BIT,
        "order": MemcpyOrder.ROW_MAJOR,
        "nonblock": False,
    }
    device = SdkRuntime(arguments.name, cmaddr=arguments.cmaddr)
    device.load()
    device.run()
    for data in schedule["stages"]:
        stage = restored(data, arrays)
        tensors[stage.tensor] = run_stage(device, options, stage, tensors, again=False)
    device.stop()

    saved, wrong = {}, []
    for result in schedule["results"]:
        name, shape, values = result["name"], tuple(result["shape"]), tensors[result["tensor"]]
        print(f"{name}: shape {shape}, sum {values.sum(dtype=np.float64):.7g}")
        if not (arguments.operands or agrees(values, arrays[result["expected"]])):
            wrong.append(name)
        if result["sparse"]:
            saved[f"{name}.coords"], saved[f"{name}.values"] = arrays[result["coords"]], values
        elif result["coords"]:
            saved[name] = np.zeros(shape, np.float32)
            saved[name][tuple(arrays[result["coords"]])] = values
        else:
            saved[name] = values.reshape(shape) if values.size else np.zeros(shape, np.float32)
    with zipfile.ZipFile(here / "results.part", "w") as archive:
        for name, array in saved.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
    (here / "results.part").replace(here / "results.npz")
    if wrong:
        sys.exit(f"FAILED: {', '.join(wrong)} differs from the result on the CPU")
    if not arguments.operands:
        print("SUCCESS: the results agree with those on the CPU")


if __name__ == "__main__":
    main()
