"""`grad`: the kernel of a scalar result and its gradients."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.frontends.derivatives.reverse import derivative
from tcompiler.frontends.parser import parse
from tcompiler.ir.checks import operands_of, results_of
from tcompiler.ir.expr import Program, type_of
from tcompiler.ir.printing import point_at, show
from tcompiler.ir.promotion import Type, default_type
from tcompiler.kernel.devices import Device
from tcompiler.kernel.kernel import Kernel
from tcompiler.kernel.options import make_request, names_in
from tcompiler.kernel.ranks import Target
from tcompiler.kernel.targets import kernel_target
from tcompiler.lazy import lazy
from tcompiler.planner.assignments import Assignment, Typing
from tcompiler.planner.program import Request
from tcompiler.planner.tensors import Tensor
from tcompiler.records import replace


class GradientKernel(Kernel):
    """Its `source` is for real operands. Complex ones have a program with conjugates."""

    def __init__(self, program: Program, wrt: tuple[str, ...], options: dict[str, Any]) -> None:
        outputs = self._given_outputs = options["outputs"]
        self._primal, self._wrt, value = program, wrt, _value_of(program, outputs)
        derived = derivative(program, [value], wrt)
        gradients = list(derived.gradients.values())
        if outputs is None:
            outputs = [value]
        if outputs and set(gradients).isdisjoint(outputs):
            outputs = outputs + gradients
        request = make_request(
            derived.program, options["formats"], outputs, options["memory_limit"]
        )
        target, request_for = (
            kernel_target(options["target"]),
            _Requests(program, wrt, value, request),
        )
        super().__init__(request, target, options["reproducible"], request_for)

    def __reduce__(self) -> tuple[Any, ...]:
        options = self._options() | {"outputs": self._given_outputs}
        return functools.partial(grad, **options), (self._primal.source, self._wrt)


class _Requests:
    """What to plan for the gradients of `value`, by the kinds of the operands."""

    def __init__(self, primal: Program, wrt: tuple[str, ...], value: str, real: Request) -> None:
        self._primal, self._wrt, self._value, self._request = primal, wrt, value, real

    @lazy
    def _complex_request(self) -> Request:
        program = derivative(self._primal, [self._value], self._wrt, is_complex=True).program
        return replace(self._request, program=program)

    def __call__(self, operands: Mapping[str, Tensor | Type]) -> Request:
        for name in self._wrt:
            _require_differentiable(name, operands[name])
        # The user's own program is typed first, so that a mistake is shown in their text.
        typing = Typing(self._primal, operands, (self._value,))
        steps = {
            step.target.name: step for step in typing.assignments() if isinstance(step, Assignment)
        }
        if (dtype := type_of(steps[typing.stored[self._value]].expr)).kind == "c":
            raise InvalidType(
                f"{self._value} is {dtype}, and a gradient needs a real result; "
                "take its real(), imag() or abs()"
            )
        return self._complex_request if has_complex(operands) else self._request


def has_complex(operands: Mapping[str, Tensor | Type]) -> bool:
    return any(_element_type(operand).kind == "c" for operand in operands.values())


def _element_type(operand: Tensor | Type) -> np.dtype[Any]:
    return operand.dtype if isinstance(operand, Tensor) else default_type(operand)


def _require_differentiable(name: str, operand: Tensor | Type) -> None:
    if (dtype := _element_type(operand)).kind not in "fc":
        what, cure = str(dtype), f"pass {name}.astype(float)"
        if not isinstance(operand, Tensor):
            what, cure = "an int", "pass a float"
        raise InvalidType(f"{name} is {what}, which has no gradient; {cure}")
    if isinstance(operand, Tensor) and operand.packed:
        raise InvalidType(
            f"{name} is symmetric, so its entries cannot vary one by one; "
            f"pass {name}.to_dense() for the gradient by each"
        )


def _value_of(program: Program, outputs: list[str] | None) -> str:
    """The statement to differentiate."""
    targets = {statement.target.name: statement.target for statement in program.statements}
    results, named = results_of(program), [name for name in outputs or () if name in targets]
    if named and named == outputs:
        results = (next((name for name in named if not targets[name].subscripts), named[0]),)
    elif len(results) > 1:
        results = tuple(name for name in results if name in named) or results
    if len(results) > 1:
        raise InvalidValue(
            f"a gradient is of one result, and the program has {', '.join(results)}; "
            f"choose one, as in outputs=[{results[-1]!r}]"
        )
    if (target := targets[results[0]]).subscripts:
        message = f"a gradient is of a scalar result, and {show(target)} is a tensor; sum it"
        raise InvalidValue(point_at(program.source, target.at, message))
    return target.name


def _checked_wrt(program: Program, wrt: Iterable[str] | str) -> tuple[str, ...]:
    names, operands = names_in(wrt, "wrt is a list of operand names"), operands_of(program)
    if not names or len(set(names)) < len(names):
        raise InvalidValue(f"wrt must name at least one operand, each once, not {wrt!r}")
    for name in names:
        if name not in operands:
            raise InvalidValue(
                f"wrt names {name!r}, which is not an operand; "
                f"the program reads {', '.join(operands) or 'none'}"
            )
    return tuple(names)


def grad(
    source: str,
    /,
    wrt: Iterable[str] | str,
    *,
    formats: Mapping[str, str] | None = None,
    outputs: Iterable[str] | None = None,
    target: Target | Device | None = None,
    memory_limit: int | None = None,
    reproducible: bool = False,
) -> Kernel:
    """Compile a program with a real scalar result, and its gradients by the operands in `wrt`.

    The kernel returns `(value, dA, dB, ...)`. A gradient has its operand's shape and type, and a
    sparse operand's stored entries. The options are those of `compile`. `outputs` can choose the
    result to differentiate; if it names any gradient, just what it names is returned.
    """
    program = parse(source)
    options = {
        "formats": formats,
        "outputs": names_in(outputs, "outputs is a list of statement names"),
        "target": target,
        "memory_limit": memory_limit,
        "reproducible": reproducible,
    }
    return GradientKernel(program, _checked_wrt(program, wrt), options)
