"""The flags of `cp`, `gcp` and `tucker` that are arguments of the functions of those names."""

import argparse
from typing import Any

from tcompiler.cli import values

_LOSSES = (
    "poisson (the default), poisson-log, gaussian, bernoulli-odds, bernoulli-logit, rayleigh, "
    "gamma, huber(T), negative-binomial(R), beta(B), zero-truncated-poisson, "
    "or an expression in the datum x and the model's value m"
)


def _count(help: str) -> dict[str, Any]:
    return {"metavar": "N", "type": values.count, "help": help}


def _number(help: str) -> dict[str, Any]:
    return {"metavar": "X", "type": values.number, "help": help}


def _start(choices: str) -> dict[str, Any]:
    return {"metavar": "START", "help": f"{choices}, or a model's file"}


_RANK = _count("the number of components")
_MASK = {
    "metavar": "MASK",
    "help": "the observed cells: a file that is 1 there or a table of them; "
    "'stored' for the entries of a sparse input; or 'finite' for all but NaN",
}
_ALTERNATING = {
    "max_iters": _count("the most iterations (default 50)"),
    "tol": _number("stop when the fit changes by less (default 1e-4); 0 runs every iteration"),
    "nonnegative": {"action": "store_true", "help": "allow no negative entry in the model"},
}
_EVERY: dict[str, dict[str, Any]] = {
    "seed": _count("for all that is random (default 0)") | {"default": 0},
    "checkpoint": {"metavar": "FILE", "help": "keep the run's state there, and go on from it"},
}
_OPTIONS: dict[str, dict[str, dict[str, Any]]] = {
    "cp": {"init": _start("random (the default), svd"), **_ALTERNATING, "mask": _MASK},
    "gcp": {
        "loss": {"help": _LOSSES},
        "bound": _number("the least factor entry; a named loss has its own"),
        "method": {
            "metavar": "NAME",
            "help": "adam (the default), local-sgd, elastic, sgd or lbfgsb",
        },
        "polish": {
            "action": argparse.BooleanOptionalAction,
            "help": "end with full gradients, if they are cheap (the default)",
        },
        "period": _count("the steps between exchanges, for local-sgd and elastic"),
        "tune_grid": {
            "action": "store_true",
            "help": "time nearby grids of ranks, and take the best",
        },
        "sampling": {
            "metavar": "NAME",
            "help": "uniform, stratified, semi-stratified, weighted or nonzeros",
        },
        "batch_size": _count("the samples of a step, nonzero and zero together"),
        "epoch_iters": _count("the steps of an epoch"),
        "max_epochs": _count("the most epochs (default 100)"),
        "rate": _number("the size of the first steps"),
        "decay": _number("what a failed epoch multiplies the rate by"),
        "max_fails": _count("the failed epochs that a run survives"),
        "tol": _number("an epoch fails if it adds less than this share to the gain so far"),
        "init": _start("random (the default)"),
        "starts": _count("random starts, of which the best goes on"),
        "mask": _MASK,
    },
    "tucker": {
        "modes": {
            "metavar": "A,B",
            "type": values.names,
            "help": "the modes to reduce, by name or from 0 (default all)",
        },
        "init": _start("svd (the default), random"),
        **_ALTERNATING,
    },
}
PURPOSES = {
    "cp": "fit a CP model by alternating least squares",
    "gcp": "fit a CP model under any loss, such as Poisson for counts",
    "tucker": "fit a Tucker model",
}


def _ranks(text: str) -> int | tuple[int, ...]:
    ranks = values.extents(text)
    return ranks if len(ranks) > 1 else ranks[0]


def add_decomposition(parser: argparse.ArgumentParser, command: str) -> None:
    add, options = parser.add_argument, _OPTIONS[command] | _EVERY
    add("input", metavar="INPUT", help="a tensor file or a table of events")
    if command == "tucker":
        purpose = "the core's extents, or one for all modes"
        add(
            "--ranks",
            "--rank",
            dest="rank",
            metavar="P,Q,R",
            type=_ranks,
            required=True,
            help=purpose,
        )
    else:
        add("--rank", required=True, **_RANK)
    text = ", or its weights and factors as ktensor text to .tns" * (command != "tucker")
    add("-o", "--output", metavar="FILE", help=f"write the model to .npz{text}")
    add("--plot", metavar="FILE", help="draw the factors, to .png, .pdf or .svg")
    for name, flag in options.items():
        add("--" + name.replace("_", "-"), **flag)
    add("--dtype", choices=("float64", "float32"), help="convert the data first")
    parser.set_defaults(options=tuple(options))
