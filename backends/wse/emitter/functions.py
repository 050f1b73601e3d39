"""The language's scalar functions in CSL. Those that <math> lacks are written out."""

from typing import NamedTuple


class Written(NamedTuple):
    """The body of a function of `a` and perhaps `b`, and about how many cycles a call takes."""

    body: str
    cycles: int
    uses: tuple[str, ...] = ()


SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
SYMBOLS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
LIBRARY = {name: f"math.{name}_f32" for name in ("abs", "exp", "log", "pow", "sqrt", "tanh")}
IN_LANES = {"add": "@fadds", "sub": "@fsubs", "mul": "@fmuls", "neg": "@fnegs", "abs": "@fabss"}

WRITTEN = {
    # A NaN wins either comparison, as in NumPy.
    "max": Written("return if (a >= b or a != a) a else b;", 20),
    "min": Written("return if (a <= b or a != a) a else b;", 20),
    "sign": Written(
        "if (a > 0.0) { return 1.0; }\nif (a < 0.0) { return -1.0; }\nreturn a - a;", 20
    ),
    "log1p": Written(
        "// The quotient makes up for the digits of a that the sum rounds away.\n"
        "const sum = 1.0 + a;\n"
        "if (sum == 1.0) { return a; }\n"
        "if (a > 1.0) { return math.log_f32(sum); }\n"
        "return math.log_f32(sum) * (a / (sum - 1.0));",
        58,
    ),
    "sigmoid": Written("return 1.0 / (1.0 + math.exp_f32(-a));", 42),
    "softplus": Written(
        "if (a > 0.0) { return a + log1p(math.exp_f32(-a)); }\nreturn log1p(math.exp_f32(a));",
        104,
        ("log1p",),
    ),
}
