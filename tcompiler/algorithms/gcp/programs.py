"""The programs of generalized CP, as text. Mode n has the factor An and the gradient Gn."""

from collections.abc import Callable

from tcompiler.algorithms.gcp.losses import DATUM, MODEL, Loss
from tcompiler.algorithms.modes import indices_for
from tcompiler.frontends.derivatives.reverse import derivative, slope
from tcompiler.frontends.parser import parse
from tcompiler.ir.expr import Access, Apply, Expr, Statement, walk
from tcompiler.ir.printing import show, show_statement
from tcompiler.ir.rewrites import replace


def _at(expr: Expr, subscripts: list[str]) -> str:
    elements = {scalar: Access(scalar.name, tuple(subscripts)) for scalar in (DATUM, MODEL)}
    return f"({show(replace(expr, dict(elements.items())))})"


def _rows(order: int) -> list[str]:
    return [f"A{mode}[I{mode}[s],r]" for mode in range(order)]


def _term(loss: Loss, corrected: bool, weighted: bool, form: Callable[[Expr], Expr]) -> str:
    """A sample's term, with `form` of the loss."""
    anywhere, at_zero = (_at(form(expr), ["s"]) for expr in (loss.expr, loss.at_zero))
    nonzero = f"({anywhere} - {at_zero})" if corrected else anywhere
    zero = f"{'w[s] * ' * weighted}{at_zero}"
    return f"where(x[s] != 0, nonzero_weight * {nonzero}, zero_weight * {zero})"


def sampled_loss(loss: Loss, order: int, corrected: bool, weighted: bool = False) -> str:
    term = _term(loss, corrected, weighted, lambda expr: expr)
    return f"m[s] = sum[r]({' * '.join(_rows(order))})\nloss = sum[s]({term})"


def sampled_gradient(loss: Loss, order: int, corrected: bool, weighted: bool = False) -> str:
    """Adds the gradient of `sampled_loss` to those of all modes."""
    rows, term = (
        _rows(order),
        _term(loss, corrected, weighted, lambda expr: slope(expr, MODEL.name)),
    )
    lines = [f"m[s] = sum[r]({' * '.join(rows)})", f"y[s] = {term}"]
    for mode in range(order):
        others = " * ".join(rows[:mode] + rows[mode + 1 :])
        lines.append(f"G{mode}[I{mode}[s],r] += y[s] * {others}")
    return "\n".join(lines)


def undefined_below_zero(loss: Loss) -> str:
    """Counts the samples at which the loss is defined for `m`, but not for `-m`."""
    at: dict[Expr, Expr] = {DATUM: Access("x", ("s",)), MODEL: Access("m", ("s",))}
    above = show(replace(loss.expr, at))
    below = show(replace(loss.expr, {**at, MODEL: Apply("neg", (at[MODEL],))}))
    return f"f[s] = {above}\ng[s] = {below}\ncount = sum[s]((f[s] == f[s]) * (g[s] != g[s]))"


def _over_cells(order: int, term: Callable[[list[str]], str]) -> str:
    modes = indices_for(order)
    cell, product = ",".join(modes), " * ".join(f"A{n}[{i},r]" for n, i in enumerate(modes))
    return f"m[{cell}] = sum[r]({product})\nloss = sum[{cell}]({term(modes)})"


def loss_of_zeros(loss: Loss, order: int) -> str:
    """The loss if every cell were zero. The planner collapses it where it is a polynomial."""
    unused = "" if MODEL in walk(loss.at_zero) else f" + 0 * m[{','.join(indices_for(order))}]"
    return _over_cells(order, lambda modes: _at(loss.at_zero, modes) + unused)


def gradient_of_zeros(loss: Loss, order: int) -> str:
    """Adds the gradient of `loss_of_zeros` to those of all modes."""
    factors = [f"A{mode}" for mode in range(order)]
    derived = derivative(parse(loss_of_zeros(loss, order)), ["loss"], factors)
    totals = {derived.gradients[name]: f"G{mode}" for mode, name in enumerate(factors)}
    statements = (
        Statement(Access(totals[s.target.name], s.target.subscripts), s.expr, accumulates=True)
        if s.target.name in totals
        else s
        for s in derived.program.statements
    )
    return "\n".join(map(show_statement, statements))


def dense_loss(loss: Loss, order: int, has_zeros: bool) -> str:
    def term(modes: list[str]) -> str:
        anywhere, at_zero = _at(loss.expr, modes), _at(loss.at_zero, modes)
        return f"where(x[{','.join(modes)}] != 0, {anywhere}, {at_zero})" if has_zeros else anywhere

    return _over_cells(order, term)
