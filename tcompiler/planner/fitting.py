"""Finding a plan within a memory limit: by making memory dearer, and by slicing the work."""

from collections.abc import Callable, Iterator

from tcompiler.errors import OutOfMemory
from tcompiler.native.sizes import format_bytes
from tcompiler.planner.plan import Plan
from tcompiler.planner.problem import ONLY_MEMORY_COUNTS, Setting
from tcompiler.records import replace

# Seconds a byte: memory is cheap, then dear, then all that counts.
_BYTE_PRICES = (1e-9, 1e-7, ONLY_MEMORY_COUNTS)
# An assignment's share of the limit; earlier ones' results may hold the rest.
_SHARES = (1.0, 0.5, 0.1)
# A plan that is no more than this much slower than with all memory is not worth bettering.
_GOOD_ENOUGH = 1.5


def plan_within(setting: Setting, make: Callable[[Setting], Plan], statements: int) -> Plan:
    limit = setting.machine.memory_limit

    def attempt(byte_price: float, budget: float | None = None) -> Plan:
        changed = replace(setting, byte_price=byte_price, budget=budget)
        plans.append(make(replace(changed, tensors=dict(setting.tensors))))
        return plans[-1]

    plans: list[Plan] = []
    free = attempt(0.0)
    if limit is None or free.temporary_bytes <= limit:
        return free

    def first_fitting(attempts: Iterator[Plan]) -> Plan | None:
        return next((plan for plan in attempts if plan.temporary_bytes <= limit), None)

    whole = first_fitting(map(attempt, _BYTE_PRICES))
    if whole and whole.seconds <= _GOOD_ENOUGH * free.seconds:
        return whole
    prices = (0.0, _BYTE_PRICES[1]) if whole else (0.0, *_BYTE_PRICES[1:])
    shares = _SHARES[:statements]
    sliced = first_fitting(attempt(price, limit * share) for price in prices for share in shares)
    if fitting := [plan for plan in (whole, sliced) if plan]:
        return min(fitting, key=lambda plan: plan.seconds)
    needed = min(plan.temporary_bytes for plan in plans)
    raise OutOfMemory(
        f"the leanest plan found needs {format_bytes(needed)} ({needed:,} bytes) for "
        f"temporaries and converted copies, and memory_limit allows {limit:,} bytes"
    )
