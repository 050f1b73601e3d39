"""The operator table. A new function is one row."""

import enum
from collections.abc import Callable
from typing import Any

import numpy as np

from tcompiler.records import record


class AtZero(enum.Enum):
    """When an operator's result is absent."""

    PRODUCT = "if any argument is"
    QUOTIENT = "if the first argument is"
    SUM = "if all arguments are"
    CHOICE = "if the branch that it could take is"
    FUNCTION = "if all arguments but literals are, and the function is zero there"


@record
class Csl:
    """A function on the mesh, and about how many cycles a call takes.

    `text` is the name of one in `math`, or a body, which may call others of the table by name.
    """

    text: str
    cycles: int = 30


@record
class Operator:
    """In the texts, the arguments are `a`, `b` and `c`.

    `derivatives` are in the tensor language, one for each argument, for real arguments; where
    one is `where(c, d, 0)`, nothing flows to that argument outside `c`, not even a NaN. `native`
    is numba source; `special` overrules it for some kinds of element, by NumPy's letters.
    `in_lanes` lists the kinds of its last argument for which it also works on a vector of elements,
    spelled `native_in_lanes` if that differs. `nanoseconds` is for a scalar, or for one register.

    Only the first three fields are needed, and `numpy` must take floats. Leaving out another
    costs speed, or a target.
    """

    numpy: Callable[..., Any]
    native: str
    derivatives: tuple[str, ...]
    at_zero: AtZero = AtZero.FUNCTION
    symbol: str | None = None
    in_lanes: str = ""
    special: tuple[tuple[str, str], ...] = ()
    native_in_lanes: str = ""
    takes_complex: bool = True
    nanoseconds: float = 0.15
    # Only the planner writes it.
    internal: bool = False
    # If it is not holomorphic: the `h` for which real(h * da) is real(g * the result's change).
    pullback: str = ""
    # Without it, the mesh refuses a function that it does not lower to others.
    csl: Csl | None = None
    # Facts that help to prove symmetry and signs: of any arguments; f(-a) = f(a); of real floats.
    commutative: bool = False
    even: bool = False
    nonnegative: bool = False

    @property
    def arity(self) -> int:
        return len(self.derivatives)


def _inexact(a: Any) -> Any:
    return np.asarray(a, np.result_type(a, np.float32)) + 0.0


def _on_floats(function: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy would give float16 for the smallest integers, which is no element type."""

    def on_floats(*args: Any) -> Any:
        if np.result_type(*args).kind in "fc":
            return function(*args)
        return function(*(_inexact(a) if hasattr(a, "dtype") else float(a) for a in args))

    return on_floats


def _sigmoid(a: Any) -> Any:
    return 1 / (1 + np.exp(-a))


def _softplus(a: Any) -> Any:
    return np.logaddexp(a, 0)


def _power(a: Any, b: Any) -> Any:
    if np.result_type(a, b).kind != "i":
        return np.power(a, b)
    # NumPy raises on a negative power of an integer; a kernel cannot, and truncates like Fortran.
    a, b = (np.asarray(x, np.result_type(a, b)) for x in (a, b))
    return np.power(a, np.where(b < 0, b & 1, b)) * ((b >= 0) | (a == 1) | (a == -1))


def _comparison(numpy: Callable[..., Any], symbol: str) -> Operator:
    unordered = symbol in ("==", "!=")
    return Operator(
        numpy,
        f"a {symbol} b",
        ("0", "0"),
        symbol=symbol,
        in_lanes="fiub",
        takes_complex=unordered,
        commutative=unordered,
    )


def float_function(
    numpy: Callable[..., Any], native: str, *derivatives: str, on_complex: str = "", **facts: Any
) -> Operator:
    """A function of floats, and of complex numbers if it has a form for them.

    It runs in lanes unless `native` calls NumPy, whose functions numba has for scalars only.
    """
    return Operator(
        _on_floats(numpy),
        native,
        derivatives,
        in_lanes="" if "np." in native else "f",
        special=(("c", on_complex),),
        takes_complex=bool(on_complex),
        **facts,
    )


def _chosen(condition: str) -> str:
    """The derivative of `max` or `min`, which a tie shares equally."""
    return f"where({condition}, where(a == b, 0.5, 1), 0)"


OPERATORS: dict[str, Operator] = {
    "add": Operator(np.add, "a + b", ("1", "1"), AtZero.SUM, "+", "fiub", (("b", "a | b"),)),
    "sub": Operator(np.subtract, "a - b", ("1", "-1"), AtZero.SUM, "-", "fiu"),
    "mul": Operator(
        np.multiply,
        "a * b",
        ("b", "a"),
        AtZero.PRODUCT,
        "*",
        "fiub",
        (("b", "a & b"),),
        commutative=True,
    ),
    "div": Operator(
        np.true_divide,
        "a / b",
        ("1 / b", "-a / b / b"),
        AtZero.QUOTIENT,
        "/",
        "f",
        (("c", "np.divide(a, b)"),),
        nanoseconds=1.3,
    ),
    "neg": Operator(np.negative, "-a", ("-1",), symbol="-", in_lanes="fiu"),
    "pow": Operator(
        _power,
        "np.power(a, b)",
        # 0^0 is 1 from both sides. `b^0` is a one that gives the logarithm the type of the power.
        ("b * where((a == 0) * (b == 0), 1, a)^(b - 1.0)", "a^b * log(where(a == 0, b^0, a))"),
        symbol="^",
        special=(("iu", "integer_power(a, b)"), ("c", "complex_power(a, b)")),
        nanoseconds=12.0,
        csl=Csl("math.pow_f32"),
    ),
    "lt": _comparison(np.less, "<"),
    "le": _comparison(np.less_equal, "<="),
    "gt": _comparison(np.greater, ">"),
    "ge": _comparison(np.greater_equal, ">="),
    "eq": _comparison(np.equal, "=="),
    "ne": _comparison(np.not_equal, "!="),
    "exp": float_function(
        np.exp,
        "exp(a)",
        "exp(a)",
        on_complex="np.exp(a)",
        nanoseconds=3.0,
        csl=Csl("math.exp_f32"),
        nonnegative=True,
    ),
    "log": float_function(
        np.log, "log(a)", "1 / a", on_complex="np.log(a)", nanoseconds=4.0, csl=Csl("math.log_f32")
    ),
    "log1p": float_function(
        np.log1p,
        "log1p(a)",
        "1 / (1 + a)",
        on_complex="np.log1p(a)",
        nanoseconds=5.0,
        csl=Csl(
            "// The quotient makes up for the digits of a that the sum rounds away.\n"
            "const sum = 1.0 + a;\n"
            "if (sum == 1.0) { return a; }\n"
            "if (a > 1.0) { return math.log_f32(sum); }\n"
            "return math.log_f32(sum) * (a / (sum - 1.0));",
            58,
        ),
    ),
    "sqrt": float_function(
        np.sqrt,
        "sqrt(a)",
        "0.5 / sqrt(a)",
        on_complex="cmath.sqrt(a)",
        nanoseconds=2.0,
        csl=Csl("math.sqrt_f32"),
        nonnegative=True,
    ),
    "tanh": float_function(
        np.tanh,
        "tanh(a)",
        "1 - tanh(a)^2",
        on_complex="cmath.tanh(a)",
        nanoseconds=6.0,
        csl=Csl("math.tanh_f32"),
    ),
    "sigmoid": float_function(
        _sigmoid,
        "sigmoid(a)",
        "sigmoid(a) * sigmoid(-a)",
        on_complex="np.divide(1, 1 + np.exp(-a))",
        nanoseconds=4.0,
        csl=Csl("return 1.0 / (1.0 + math.exp_f32(-a));", 42),
        nonnegative=True,
    ),
    "softplus": float_function(
        _softplus,
        "softplus(a)",
        "sigmoid(a)",
        nanoseconds=8.0,
        csl=Csl(
            "if (a > 0.0) { return a + log1p(math.exp_f32(-a)); }\nreturn log1p(math.exp_f32(a));",
            104,
        ),
        nonnegative=True,
    ),
    "square": Operator(np.square, "a * a", ("2 * a",), in_lanes="fiu", even=True),
    "abs": Operator(
        np.abs,
        "abs(a)",
        ("sign(a)",),
        in_lanes="fiub",
        special=(("bu", "a"),),
        pullback="real(g) * conj(sign(a))",
        csl=Csl("math.abs_f32", 2),
        even=True,
        nonnegative=True,
    ),
    "sign": Operator(
        np.sign,
        "np.sign(a)",
        ("0",),
        in_lanes="fiu",
        special=(("c", "complex_sign(a)"), ("u", "a != 0")),
        native_in_lanes="sign(a)",
        pullback="where(a != 0, 1j * imag(g * sign(a)) * conj(sign(a)) / abs(a), 0)",
        csl=Csl("if (a > 0.0) { return 1.0; }\nif (a < 0.0) { return -1.0; }\nreturn a - a;", 20),
    ),
    "conj": Operator(
        np.conj, "a", ("1",), in_lanes="fiu", special=(("c", "a.conjugate()"),), pullback="conj(g)"
    ),
    "real": Operator(
        np.real, "a", ("1",), in_lanes="fiu", special=(("c", "a.real"),), pullback="real(g)"
    ),
    "imag": Operator(
        np.imag, "0", ("0",), special=(("c", "a.imag"), ("b", "False")), pullback="-1j * real(g)"
    ),
    "max": Operator(
        np.maximum,
        "maximum(a, b)",
        (_chosen("a >= b"), _chosen("b >= a")),
        in_lanes="fiub",
        takes_complex=False,
        # A NaN wins either comparison, as in NumPy.
        csl=Csl("return if (a >= b or a != a) a else b;", 20),
        commutative=True,
    ),
    "min": Operator(
        np.minimum,
        "minimum(a, b)",
        (_chosen("a <= b"), _chosen("b <= a")),
        in_lanes="fiub",
        takes_complex=False,
        csl=Csl("return if (a <= b or a != a) a else b;", 20),
        commutative=True,
    ),
    "where": Operator(
        np.where,
        "b if a else c",
        ("0", "where(a, 1, 0)", "where(a, 0, 1)"),
        AtZero.CHOICE,
        in_lanes="fiub",
        native_in_lanes="blend(a, b, c)",
    ),
    "stored": Operator(
        lambda a: np.ones(np.shape(a), bool),
        "1",
        ("0",),
        AtZero.QUOTIENT,
        nanoseconds=0,
        nonnegative=True,
        internal=True,
    ),
    # The sum of `a` terms that are all `b`.
    "repeated": Operator(
        lambda a, b: np.where(a, a * b, 0),
        "a * b if a != 0 else a",
        ("b", "a"),
        AtZero.PRODUCT,
        internal=True,
    ),
}

# Each reduction, and the operator that it folds with.
REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


def functions() -> list[str]:
    """The operators that a program calls by name."""
    return [name for name, op in OPERATORS.items() if op.symbol is None and not op.internal]


def identity(reduction: str, dtype: np.dtype[Any]) -> float:
    """What a reduction of no terms starts from."""
    if reduction in ("sum", "prod"):
        return int(reduction == "prod")
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if reduction == "max" else np.iinfo(dtype).max
    if dtype.kind == "b":
        return reduction == "min"
    return -np.inf if reduction == "max" else np.inf
