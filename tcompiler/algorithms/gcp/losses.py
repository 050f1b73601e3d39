"""The losses: each an expression in `x` and `m`, a domain for `x`, a bound for the factors."""

import difflib
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.frontends.derivatives.terms import at_zero
from tcompiler.frontends.parser import parse
from tcompiler.ir.expr import Access, Apply, Const, Expr, walk
from tcompiler.ir.printing import point_at
from tcompiler.native.memory import Array
from tcompiler.records import record

DATUM, MODEL = Access("x", ()), Access("m", ())
# Derivatives are deeper than their expressions, and must stay within the language's limits.
MAX_DEPTH, MAX_TERMS = 40, 400


class Domain(NamedTuple):
    description: str
    holds: Callable[[Array], Array]


REAL = Domain("real numbers", np.isfinite)
_BINARY = Domain("0 or 1", lambda x: (x == 0) | (x == 1))
_COUNTS = Domain("counts (whole numbers from 0)", lambda x: (x >= 0) & (x == np.floor(x)))
_POSITIVE_COUNTS = Domain("whole numbers from 1", lambda x: (x >= 1) & (x == np.floor(x)))
_POSITIVE = Domain("numbers above 0", lambda x: x > 0)
_NONNEGATIVE = Domain("numbers from 0", lambda x: x >= 0)


class _Parameter(NamedTuple):
    description: str
    example: float
    allows: Callable[[float], bool]


class _Named(NamedTuple):
    """In the text, `u` is `m` kept off zero, and `p` is the parameter."""

    text: str
    domain: Domain
    bound: float | None
    parameter: _Parameter | None = None


NAMED = {
    "gaussian": _Named("(m - x)^2", REAL, None),
    "bernoulli-odds": _Named("log1p(m) - x * log({u})", _BINARY, 0.0),
    "bernoulli-logit": _Named("softplus(m) - x * m", _BINARY, None),
    "poisson": _Named("m - x * log({u})", _COUNTS, 0.0),
    "poisson-log": _Named("exp(m) - x * m", _COUNTS, None),
    "rayleigh": _Named(f"2 * log({{u}}) + {math.pi / 4} * (x / {{u}})^2", _POSITIVE, 0.0),
    "gamma": _Named("x / {u} + log({u})", _POSITIVE, 0.0),
    "huber": _Named(
        "where(abs(m - x) < {p}, (m - x)^2, 2 * {p} * abs(m - x) - {p}^2)",
        REAL,
        None,
        _Parameter("a threshold above 0", 0.25, lambda p: p > 0),
    ),
    "negative-binomial": _Named(
        "({p} + x) * log1p(m) - x * log({u})",
        _COUNTS,
        0.0,
        _Parameter("a number of failures above 0", 3, lambda p: p > 0),
    ),
    "beta": _Named(
        "{u}^{p} / {p} - x * {u}^({p} - 1) / ({p} - 1)",
        _NONNEGATIVE,
        0.0,
        _Parameter("a power other than 0 (gamma) and 1 (poisson)", 0.5, lambda p: p not in (0, 1)),
    ),
    "zero-truncated-poisson": _Named(
        "m - x * log({u}) + log(1 - exp(-m) + 1e-10)", _POSITIVE_COUNTS, 0.0
    ),
}
ALIASES = {"normal": "gaussian", "binary": "bernoulli-odds", "count": "poisson"}
_CALL = re.compile(r"\s*([A-Za-z][A-Za-z_ -]*+)(?:\(([^()]*)\))?\s*")


@record
class Loss:
    """In `at_zero`, x is 0, and annihilates as an absent entry does: `x * log(x)` is 0."""

    name: str
    expr: Expr
    at_zero: Expr
    domain: Domain
    bound: float | None


def checked_loss(loss: Any, unit: float = 1.0) -> Loss:
    """The loss that has this name, or that this expression spells, for data of about `unit`."""
    if not isinstance(loss, str):
        raise InvalidType(f"loss is a name or an expression in x and m, as text, not {loss!r}")
    if call := _CALL.fullmatch(loss):
        name = re.sub("[_ ]", "-", call[1].strip().lower())
        if named := NAMED.get(name := ALIASES.get(name, name)):
            return _named_loss(name, named, call[2], unit)
        if not {"x", "m"} & set(re.findall(r"\w+", loss)):
            close = difflib.get_close_matches(name, [*NAMED, *ALIASES], 1)
            hint = f" (did you mean {close[0]!r}?)" if close else ""
            raise InvalidValue(
                f"unknown loss {loss!r}{hint}; give an expression in x and m, "
                f"or one of {', '.join(NAMED)}"
            )
    return _loss(loss.strip(), loss, REAL, None)


def _named_loss(name: str, named: _Named, argument: str | None, unit: float) -> Loss:
    wanted, value = named.parameter, math.nan
    if wanted is None and argument is not None:
        raise InvalidValue(f"the {name} loss takes no parameter, and was given ({argument})")
    if wanted is not None:
        try:
            value = float(re.sub(r"^\s*\w+\s*=", "", argument or "nan"))
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and wanted.allows(value)):
            given = "" if argument is None else f", not ({argument})"
            raise InvalidValue(
                f"the {name} loss takes {wanted.description}, "
                f"as in '{name}({wanted.example})'{given}"
            )
        name = f"{name}({value!r})"
    # What keeps m off zero must be far below the data.
    exponent = min(-10, math.floor(math.log10(unit)) - 8)
    text = named.text.format(u=f"(m + 1e{exponent})", p=f"({value!r})")
    return _loss(name, text, named.domain, named.bound)


def _loss(name: str, text: str, domain: Domain, bound: float | None) -> Loss:
    program = parse(f"loss = {text.strip()}")
    expr, *others = (statement.expr for statement in program.statements)
    if others:
        raise InvalidValue(f"a loss is one expression in x and m, and {text!r} has statements")
    for node in walk(expr):
        is_number = isinstance(node, Const) and not isinstance(node.value, complex)
        if not (is_number or isinstance(node, Apply) or node in (DATUM, MODEL)):
            message = "a loss is made of x (the datum), m (the model's value) and real numbers"
            raise InvalidValue(point_at(program.source, node.at, message))
    if MODEL not in walk(expr):
        raise InvalidValue(f"the loss {text!r} does not depend on m, the model's value")
    if DATUM not in walk(expr):
        raise InvalidValue(f"the loss {text!r} does not depend on x, the datum")
    if expr.depth > MAX_DEPTH or expr.weight > MAX_TERMS:
        raise InvalidValue(
            f"a loss has at most {MAX_TERMS} operations and operands, {MAX_DEPTH} deep; "
            f"this has {expr.weight}, {expr.depth} deep"
        )
    return Loss(name, expr, at_zero(expr, DATUM.name), domain, bound)
