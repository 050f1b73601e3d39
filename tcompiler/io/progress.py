"""A file that shows how far it has been read, once the reading has lasted a while."""

import io
import os
import sys
import time
from typing import Any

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
            from tqdm import tqdm

            self._bar = tqdm(
                desc=os.path.basename(self.name),
                initial=self._position,
                total=os.fstat(self.fileno()).st_size or None,
                unit="B",
                unit_scale=True,
                leave=False,
                file=sys.stderr,
            )
        return count

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        super().close()
