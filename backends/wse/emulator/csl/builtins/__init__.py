"""CSL's builtins and libraries. Importing a module registers what it defines."""

from tcompiler.backends.wse.emulator.csl.builtins import (
    descriptors,
    general,
    layout,
    libraries,
    operations,
    tasks,
)

__all__ = ["descriptors", "general", "layout", "libraries", "operations", "tasks"]
