"""Checking the options of `compile`."""

import math
import numbers
from collections.abc import Iterable, Mapping

from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.ir.checks import normal_name, operands_of, results_of
from tcompiler.ir.expr import Program
from tcompiler.planner.program import Request
from tcompiler.storage.formats import Format, is_symmetric, parse_format


def make_request(
    program: Program,
    formats: Mapping[str, str] | None,
    outputs: Iterable[str] | str | None,
    memory_limit: float | None,
) -> Request:
    results = results_of(program, names_in(outputs, "outputs is a list of statement names"))
    parsed, symmetric = _formats(program, formats)
    return Request(program, results, parsed, _byte_count(memory_limit), symmetric)


def names_in(given: Iterable[str] | str | None, rule: str) -> list[str] | None:
    """An option that is one name or several. `rule` says so, if it is not."""
    if given is None:
        return None
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(name, str) for name in names):
        raise InvalidType(f"{rule}, not {given!r}")
    return [normal_name(name) for name in names]


def _formats(
    program: Program, formats: Mapping[str, str] | None
) -> tuple[dict[str, Format | None], frozenset[str]]:
    """The formats that have levels or are dense, and the names that are to be symmetric."""
    if formats is not None and not isinstance(formats, Mapping):
        raise InvalidType(f"formats maps names to formats, as in {{'X': 'csf'}}, not {formats!r}")
    tensors = operands_of(program) | {s.target.name: s.target for s in program.statements}
    parsed, symmetric = {}, set()
    for given, text in (formats or {}).items():
        if (name := normal_name(str(given))) not in tensors:
            raise InvalidValue(f"formats names {given}; the program has {', '.join(tensors)}")
        try:
            if is_symmetric(text, len(tensors[name].subscripts)):
                symmetric.add(name)
            else:
                parsed[name] = parse_format(text, len(tensors[name].subscripts))
        except InvalidValue as error:
            raise InvalidValue(f"for {name}: {error}") from None
    return parsed, frozenset(symmetric)


def _byte_count(limit: float | None) -> int | None:
    if limit is None or limit == math.inf:
        return None
    if isinstance(limit, bool) or not isinstance(limit, numbers.Real):
        raise InvalidType(f"memory_limit is a number of bytes, not {limit!r}")
    if not limit >= 0:
        raise InvalidValue(f"memory_limit is a number of bytes, not {limit}")
    return int(limit)
