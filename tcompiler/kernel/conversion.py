"""`asarray`: whatever can be an operand, as a NumPy array or one of our tensors."""

from typing import Any

import numpy as np

from tcompiler.kernel.door import admit_tensor
from tcompiler.native.host import usable_cores
from tcompiler.native.shortage import within_memory
from tcompiler.storage import convert, symmetric
from tcompiler.storage.copies import detached
from tcompiler.storage.formats import is_symmetric, parse_format
from tcompiler.storage.tensor import SparseTensor


@within_memory
def asarray(x: Any, format: str | None = None) -> Any:
    """A NumPy array, `SparseTensor` or `SymmetricTensor`, from those or another library's tensor.

    Without `format`, what is dense stays dense and what is sparse keeps the nearest format. A dense
    result may share memory with `x`. A sparse one never does, as it is immutable.
    """
    if isinstance(x, symmetric.SymmetricTensor):
        return x if format is None or is_symmetric(format) else asarray(x.to_dense(), format)
    if is_symmetric(format):
        return symmetric.from_dense(admit_tensor("x", x))
    if isinstance(x, SparseTensor):
        return x if format is None else x.to_format(format)
    given = admit_tensor("x", x)
    assert not isinstance(given, symmetric.SymmetricTensor)
    wanted = None if format is None else parse_format(format, len(given.shape))
    if isinstance(given, np.ndarray):
        return SparseTensor(convert.from_dense(given, wanted, usable_cores())) if wanted else given
    if format is not None and wanted is None:
        return SparseTensor(given.primary).to_dense()
    layout = given.get(wanted, usable_cores()) if wanted else given.primary
    return SparseTensor(detached(layout, given.primary.arrays()))
