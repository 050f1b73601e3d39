"""Bars on standard error, for work that has lasted a while."""

import io
import os
import sys
import time
from typing import Any

from tcompiler.forking import no_fork

QUIET_SECONDS = 1.0


class MeteredFile(io.FileIO):
    """A file that shows how far it has been read: with `shown` None, only on a terminal."""

    _bar: Any = None

    def __init__(self, name: str, shown: bool | None) -> None:
        super().__init__(name)
        self._shown = is_shown(shown)
        self._opened, self._position = time.monotonic(), 0

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        self._position += count
        if self._bar is not None:
            self._bar.update(count)
        elif self._shown and count and time.monotonic() - self._opened >= QUIET_SECONDS:
            self._bar = new_bar(
                desc=os.path.basename(self.name),
                initial=self._position,
                total=os.fstat(self.fileno()).st_size or None,
                unit="B",
                unit_scale=True,
            )
        return count

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        super().close()


def is_shown(wish: bool | None) -> bool:
    return bool(sys.stderr) and (sys.stderr.isatty() if wish is None else wish)


def new_bar(**options: Any) -> Any:
    with no_fork():
        from tqdm import tqdm

    # tqdm draws nothing on a terminal that gives no size, as in some containers.
    return tqdm(leave=False, ncols=_terminal_width() - 1, nrows=24, file=sys.stderr, **options)


def _terminal_width() -> int:
    try:
        return os.get_terminal_size(sys.stderr.fileno()).columns or 80
    except (OSError, ValueError):
        return 80
