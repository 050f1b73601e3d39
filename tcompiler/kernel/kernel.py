"""`Kernel`, `compile` and `evaluate`."""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast

from tcompiler.errors import InvalidType
from tcompiler.forking import no_fork
from tcompiler.frontends.parser import parse
from tcompiler.ir.checks import operands_of
from tcompiler.kernel.devices import Calls, Device, Elsewhere, Job, RequestFor
from tcompiler.kernel.on_cpu import OnCPU
from tcompiler.kernel.operands import (
    collect,
)
from tcompiler.kernel.options import make_request
from tcompiler.kernel.ranks import Target
from tcompiler.kernel.results import Profile
from tcompiler.kernel.shortcuts import (
    Shortcut,
    joined,
    kinds_of,
    passed_as_given,
)
from tcompiler.kernel.targets import kernel_target
from tcompiler.native.shortage import refusal, within_memory
from tcompiler.planner.program import Request
from tcompiler.storage.formats import SYMMETRIC

if TYPE_CHECKING:
    from tcompiler.kernel.explained import Plan

_KEPT_SHORTCUTS = 256
# In place of operands whose names the door has yet to check.
_NO_SHORTCUT = (None,)


class Kernel:
    """A program from `compile`. Call it with its operands by name; any thread may, at any time."""

    def __init__(
        self,
        request: Request,
        target: Target | Device | None = None,
        reproducible: bool = False,
        request_for: "RequestFor | None" = None,
    ) -> None:
        if not isinstance(request, Request) or target is None:
            raise InvalidType("make a Kernel with tcompiler.compile")
        program = request.program
        self._request, self._target = request, target
        self._request_for = request_for or functools.partial(_for_any_operands, request)
        self._operands = tuple(operands_of(program))
        self._names, self._in_order = frozenset(self._operands), _getter(self._operands)
        # Sparse tensors remember this, so that a repeated call can be told from a first one.
        self._identity = None if reproducible else hash(program.source)
        self._shortcuts: dict[Hashable, Shortcut] = {}
        job = Job(request, self._request_for, self._identity)
        self._calls: Calls | OnCPU = (
            target._calls(job)
            if isinstance(target, Elsewhere)
            else OnCPU(target, job, self._shortcuts.clear)
        )

    @property
    def source(self) -> str:
        """The program, in the tensor language."""
        return self._request.program.source

    def __call__(self, /, *operands: Mapping[str, Any], out: Any = None, **named: Any) -> Any:
        """Run. `out` is an array, or a dict of arrays by result name, and may overlap operands."""
        return self._call(operands, named, out)

    def _call(self, positional: tuple[Any, ...], named: dict[str, Any], out: Any) -> Any:
        by_name = _merged(positional, named) if positional else named
        given = self._in_order(by_name) if by_name.keys() == self._names else _NO_SHORTCUT
        key = (*kinds_of(given if out is None else (*given, out)),)
        shortcut = self._shortcuts.get(key)
        try:
            if shortcut and (result := shortcut.run(given, out)) is not None:
                return result
            if not isinstance(calls := self._calls, OnCPU):
                return calls.call(lambda: collect(positional, named, self._operands), out)
            values = collect(positional, named, self._operands)
            result, shortcut = calls.run(values, out)
        except MemoryError as error:
            raise refusal(error) from None
        if shortcut and passed_as_given(given, values.values()):
            if len(self._shortcuts) >= _KEPT_SHORTCUTS:
                self._shortcuts.clear()
            self._shortcuts[key] = joined(self._shortcuts.get(key), shortcut)
        return result

    @within_memory
    def plan(self, /, *operands: Mapping[str, Any], out: Any = None, **named: Any) -> "Plan":
        """What the next call with these operands would do. An operand may be a `Spec`."""
        with no_fork():
            from tcompiler.kernel.opening import refuse_open

        if isinstance(self._calls, OnCPU):
            return self._calls.plan(collect(operands, named, self._operands), out, self._export)
        mappings = (each for each in (*operands, named) if isinstance(each, Mapping))
        with cast(Elsewhere, self._target)._planning(v for m in mappings for v in m.values()):
            values = collect(operands, named, self._operands)
            refuse_open(values, "which only a plan for the CPU can take")
            return self._calls.plan(values, out)

    def _export(self, *arguments: Any) -> None:
        """A plan exports through its kernel, which can be pickled with it."""
        cast(OnCPU, self._calls).export(*arguments)

    @within_memory
    def profile(self, /, *operands: Mapping[str, Any], out: Any = None, **named: Any) -> Profile:
        """Run, and time each step."""
        return self._calls.profile(lambda: collect(operands, named, self._operands), out)

    def __repr__(self) -> str:
        return f"Kernel({self._request.program.source.strip()!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(compile, **self._options()), (self.source,)

    def _options(self) -> dict[str, Any]:
        """The options of `compile` that give this kernel."""
        request = self._request
        formats = {name: str(format or "dense") for name, format in request.formats.items()}
        return {
            "formats": formats | dict.fromkeys(request.symmetric, SYMMETRIC),
            "outputs": request.results,
            "target": self._target,
            "memory_limit": request.memory_limit,
            "reproducible": self._identity is None,
        }


def run_admitted(
    kernel: Kernel, values: Mapping[str, Any], out: Any
) -> tuple[Any, Shortcut | None]:
    """Run on operands that have passed the door, and are in the program's order.

    Gives the results, and if there is one, a shortcut for further calls of this kind.
    """
    if isinstance(calls := kernel._calls, OnCPU):
        return calls.run(values, out)
    return calls.call(lambda: values, out), None


def _for_any_operands(request: Request, operands: object) -> Request:
    return request


def _getter(names: tuple[str, ...]) -> Callable[[Mapping[str, Any]], tuple[Any, ...]]:
    if len(names) > 1:
        return operator.itemgetter(*names)
    return lambda by_name: (*by_name.values(),)


def _merged(positional: tuple[Any, ...], named: dict[str, Any]) -> dict[Any, Any]:
    """A call's operands in one dict. Anything unusual gives one that fits no program."""
    if len(positional) == 1 and type(first := positional[0]) is dict:
        merged = first | named
        if len(merged) == len(first) + len(named):
            return merged
    return {None: None}


def compile(
    source: str,
    /,
    *,
    formats: Mapping[str, str] | None = None,
    outputs: Iterable[str] | None = None,
    target: Target | Device | None = None,
    memory_limit: int | None = None,
    reproducible: bool = False,
) -> Kernel:
    """Compile a program in the tensor language.

    `formats` maps names to formats, to overrule the planner. `outputs` names the results; by
    default they are the statements that no later one reads. `memory_limit` is in bytes of
    temporaries and converted copies. `reproducible` makes plans independent of earlier calls.
    """
    request = make_request(parse(source), formats, outputs, memory_limit)
    return Kernel(request, kernel_target(target), reproducible)


@functools.lru_cache(maxsize=256)
def _cached(source: str, target: Target | Device | None, reproducible: bool) -> Kernel:
    return compile(source, target=target, reproducible=reproducible)


def cached_kernel(
    source: str, target: Target | Device | None = None, *, reproducible: bool = False
) -> Kernel:
    """A kernel that is shared with other callers of the same text and target."""
    hashable = isinstance(source, str) and isinstance(target, Target | Device | None)
    return _cached(source, target, reproducible) if hashable else compile(source, target=target)


def evaluate(source: str, /, *operands: Mapping[str, Any], **named: Any) -> Any:
    """Compile `source`, or find it compiled, and call it."""
    kernel = _cached(source, None, False) if type(source) is str else cached_kernel(source)
    out = named.pop("out", None)
    return kernel._call(operands, named, out)
