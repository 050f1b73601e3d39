"""From what a file holds to a model of the right class."""

from tcompiler.algorithms.models.cp import CPModel
from tcompiler.algorithms.models.tucker import TuckerModel
from tcompiler.io.saved import TUCKER, Saved


def restored(saved: Saved) -> CPModel | TuckerModel:
    return TuckerModel._restored(saved) if saved.kind == TUCKER else CPModel._restored(saved)
