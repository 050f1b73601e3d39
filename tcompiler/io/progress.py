"""A file that shows how far it has been read, once the reading has lasted a while."""

import io
import os
import sys
import time
from typing import Any

from tcompiler.forking import no_fork

QUIET_SECONDS = 1.0


class MeteredFile(io.FileIO):
    """With `shown` None, the bar appears only if standard error is a terminal."""

    _bar: Any = None

    def __init__(self, name: str, shown: bool | None) -> None:
        super().__init__(name)
        self._shown = bool(sys.stderr) and (sys.stderr.isatty() if shown is None else shown)
        self._opened, self._position = time.monotonic(), 0

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        self._position += count
        if self._bar is not None:
            self._bar.update(count)
        elif self._shown and count and time.monotonic() - self._opened >= QUIET_SECONDS:
            with no_fork():
                from tqdm import tqdm

            self._bar = tqdm(
                desc=os.path.basename(self.name),
                initial=self._position,
                total=os.fstat(self.fileno()).st_size or None,
                unit="B",
                unit_scale=True,
                leave=False,
                # tqdm draws nothing on a terminal that gives no size, as in some containers.
                ncols=_terminal_width() - 1,
                nrows=24,
                file=sys.stderr,
            )
        return count

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        super().close()


def _terminal_width() -> int:
    try:
        return os.get_terminal_size(sys.stderr.fileno()).columns or 80
    except (OSError, ValueError):
        return 80
