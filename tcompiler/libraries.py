"""Optional libraries, which are imported only when they are needed."""

import importlib
from typing import Any

from tcompiler.errors import Error
from tcompiler.forking import no_fork


class MissingLibrary(Error, ImportError):
    """An optional library that is not installed."""


def imported(module: str, purpose: str) -> Any:
    library = module.partition(".")[0]
    try:
        with no_fork():
            return importlib.import_module(module)
    except ImportError as error:
        raise MissingLibrary(
            f"{purpose} needs {library} ({error}); pip install {library}"
        ) from None
