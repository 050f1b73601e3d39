"""Operands from the command line: files, numbers and random arrays."""

import argparse
import contextlib
import difflib
import time
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from tcompiler.cli.files import file_options, operand_in_type, read_tensor
from tcompiler.cli.labels import result_labels
from tcompiler.cli.random_values import drawn
from tcompiler.cli.targets import ranks_of
from tcompiler.errors import InvalidValue, MissingFile
from tcompiler.ir.checks import indices_of, normal_name, operands_of, reads
from tcompiler.ir.expr import Access, Program, accesses
from tcompiler.ir.printing import show
from tcompiler.kernel.door import check_names
from tcompiler.kernel.ranks import MPI
from tcompiler.kernel.spec import Spec
from tcompiler.native.memory import Array
from tcompiler.storage.symmetric import SymmetricTensor
from tcompiler.storage.tensor import SparseTensor

T = TypeVar("T")


def by_name(pairs: Iterable[tuple[str, T]], what: str) -> dict[str, T]:
    found: dict[str, T] = {}
    for name, value in pairs:
        if found.setdefault(normal_name(name), value) != value:
            raise InvalidValue(f"{what} {name} is given twice")
    return found


def load_operands(
    arguments: argparse.Namespace, program: Program, seconds: dict[str, float], *, draw: bool
) -> tuple[dict[str, Any], dict[str, dict[str, Array]]]:
    """Every operand, and the labels of the results that have them.

    Without `draw`, a random operand is a `Spec`. `seconds` receives the times.
    """
    texts, sizes = by_name(arguments.operands, "operand"), by_name(arguments.size, "--size")
    uses, shapes = operands_of(program), by_name(arguments.shape, "--shape")
    known = {index for statement in program.statements for index in indices_of(statement)}
    for index in sorted(texts.keys() & known - uses.keys()):
        if texts[index].isdigit():
            raise InvalidValue(f"{index} is an index; write --size {index}={texts[index]}")
    check_names(texts, uses)
    for flag, given, allowed in (("--size", sizes, known), ("--shape", shapes, uses.keys())):
        if unknown := given.keys() - allowed:
            raise InvalidValue(
                f"{flag} names {min(unknown)}; the program has {', '.join(sorted(allowed))}"
            )
    operands: dict[str, Any] = {}
    paths = {n: text for n, text in texts.items() if _number(text) is None and text != "random"}
    options = file_options(arguments, paths)
    for name, text in texts.items():
        if name in paths:
            start = time.perf_counter()
            try:
                tensor = read_tensor(text, options[name], shapes.get(name), arguments.on)
            except MissingFile as error:
                raise MissingFile(f"{error}{_hint(name, text)}") from None
            is_real = arguments.dtype and tensor.dtype.kind == "f"
            operands[name] = (
                operand_in_type(tensor, arguments.dtype, arguments.on) if is_real else tensor
            )
            seconds[f"read {name}"] = time.perf_counter() - start
        elif text != "random":
            operands[name] = _number(text)
    labels = result_labels(program, operands)
    shapes |= {name: np.shape(operand) for name, operand in operands.items()}
    if not (ranks := ranks_of(arguments.on)) and isinstance(arguments.on, MPI):
        operands |= {name: _described(operands[name]) for name in paths if operands[name].ndim}
    rng, start = np.random.default_rng(arguments.seed), time.perf_counter()
    for name, shape in _complete_shapes(program, shapes, sizes).items():
        if name not in operands:
            limit = _index_limit(name, program, shapes)
            spec = Spec(shape, "int64" if limit else arguments.dtype or "float64")
            operands[name] = drawn(name, spec, limit, rng, ranks) if draw else spec
            seconds["make random operands"] = time.perf_counter() - start
    return operands, labels


def _hint(name: str, text: str) -> str:
    """For a word that names no file, and was perhaps not meant to."""
    if not text.isidentifier():
        return ""
    if difflib.get_close_matches(text.lower(), ["random"]):
        return f"; did you mean {name}=random?"
    return "; an operand is a file, a number or 'random'"


def _number(text: str) -> int | float | complex | None:
    for kind in (int, float, complex):
        with contextlib.suppress(ValueError):
            return kind(text) if "_" not in text and text.strip() != "j" else None
    return None


def _complete_shapes(
    program: Program, shapes: dict[str, tuple[int, ...]], sizes: Mapping[str, int]
) -> dict[str, tuple[int, ...]]:
    """Add the shape of every tensor to `shapes`, from those that are known and from `--size`.

    Gives the operands' shapes. An index takes its extent from its own statement if it can.
    """
    modes: dict[tuple[str, int], int] = {
        (name, mode): extent for name, shape in shapes.items() for mode, extent in enumerate(shape)
    }
    statements = [[s.target, *reads(s)] for s in program.statements]
    everything = [access for statement in statements for access in statement]
    for scopes in (statements, [*statements, everything]):
        before = -1
        while before < len(modes):
            before = len(modes)
            for scope in scopes:
                _spread(scope, modes, sizes, check=scope is not everything)
    operands = operands_of(program)
    for access in (*operands.values(), *everything):
        for mode, subscript in enumerate(access.subscripts):
            if access.name not in shapes and (access.name, mode) not in modes:
                remedy = (
                    f"--size {subscript}=N"
                    if isinstance(subscript, str)
                    else f"--shape {access.name}=IxJ"
                )
                raise InvalidValue(
                    f"no file gives the extent of mode {mode} of {show(access)}; add {remedy}"
                )
        if access.name not in shapes:
            shapes[access.name] = tuple(
                modes[access.name, m] for m in range(len(access.subscripts))
            )
    return {name: shapes[name] for name in operands}


def _spread(
    scope: list[Access], modes: dict[tuple[str, int], int], sizes: Mapping[str, int], check: bool
) -> None:
    """Give each mode the extent that its index has elsewhere in `scope`."""
    places = [(s, a, m) for a in scope for m, s in enumerate(a.subscripts) if isinstance(s, str)]
    extents = dict(sizes)
    for index, access, mode in places:
        if (extent := modes.get((access.name, mode))) is not None:
            extents.setdefault(index, extent)
            if check and sizes.get(index, extent) != extent:
                raise InvalidValue(
                    f"--size gives {index} extent {sizes[index]}, "
                    f"and {show(access)} gives it {extent}"
                )
    for index, access, mode in places:
        if index in extents:
            modes.setdefault((access.name, mode), extents[index])


def _described(tensor: Any) -> Spec:
    """Ranks would have shares of a file, and a tensor that is given would be whole on each."""
    if isinstance(tensor, SparseTensor):
        return Spec(tensor.shape, tensor.dtype, "coo", tensor.nnz)
    format = "symmetric" if isinstance(tensor, SymmetricTensor) else "dense"
    return Spec(tensor.shape, tensor.dtype, format)


def _index_limit(name: str, program: Program, shapes: Mapping[str, tuple[int, ...]]) -> int | None:
    """For an index operand, how many coordinates it may hold."""
    limits = [
        shapes[access.name][mode]
        for statement in program.statements
        for access in accesses(statement.target) + accesses(statement.expr)
        for mode, subscript in enumerate(access.subscripts)
        if isinstance(subscript, Access)
        and subscript.name == name
        and mode < len(shapes[access.name])
    ]
    return max(min(limits), 1) if limits else None
