"""How many threads a piece of work repays."""

import math

from tcompiler.planner import traffic
from tcompiler.planner.problem import Setting

# Nanoseconds.
THREAD_START = 5_000.0


def share_among_threads(
    setting: Setting,
    work: float,
    most: float,
    copy_bytes: float,
    repeated: float = 0.0,
    heaviest: float = 0.0,
) -> tuple[int, float]:
    """The threads for `work` nanoseconds, and the time that it then takes.

    Each thread but the first needs `copy_bytes` of its own. Sharing adds `repeated` nanoseconds,
    and cannot divide the `heaviest` share of the work.
    """
    merging = 3 * traffic.streamed(setting.machine.processor, 2 * copy_bytes, copy_bytes)
    a_thread = THREAD_START + merging + copy_bytes * setting.byte_price * 1e9
    # Each further thread saves less, and costs the same.
    threads = max(1, round(min(most, math.sqrt(max(work, 0) / a_thread))))
    shared = work * max(1 / threads, heaviest) + (threads - 1) * a_thread
    shared += THREAD_START + repeated
    return (threads, shared) if shared < work else (1, work)
