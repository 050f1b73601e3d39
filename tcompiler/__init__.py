"""A declarative tensor-algebra compiler.

>>> import numpy as np, tcompiler as tc
>>> tc.evaluate("y[i] = A[i,j] * x[j]", A=tc.sparse(([0, 1], [1, 0]), [2.0, 3.0]), x=np.ones(2))
array([2., 3.])

The names in `__all__` are the public interface. Submodules other than `emulator` and `tenalg`
are private.
"""

from importlib import import_module as _import_module
from os import path as _path
from typing import TYPE_CHECKING, Any

from tcompiler.collecting import without_collecting as _without_collecting
from tcompiler.forking import no_fork as _no_fork

__version__ = "0.1.0"

# From the root of a clone, Python imports this folder even if a wheel is installed. There,
# `backends` and `frontends` stand beside it.
if not _path.isdir(_path.join(__path__[0], "backends")):
    __path__.append(_path.dirname(__path__[0]))

# Imported on first use, so that `import tcompiler` and `tcompiler --help` cost nothing.
_HOMES = {
    "CPModel": "algorithms.models.cp",
    "CPU": "backends.cpu.target",
    "DistributedTensor": "backends.mpi.tensor",
    "Error": "errors",
    "MPI": "kernel.ranks",
    "Kernel": "kernel.kernel",
    "LoadedKernel": "kernel.loaded",
    "MomentAccumulator": "algorithms.accumulator",
    "Plan": "kernel.explained",
    "Profile": "kernel.results",
    "Results": "kernel.results",
    "RobustParts": "algorithms.tucker.robust",
    "SparseTensor": "storage.tensor",
    "Spec": "kernel.spec",
    "SymmetricTensor": "storage.symmetric",
    "TuckerModel": "algorithms.models.tucker",
    "WSE": "kernel.wse",
    "asarray": "kernel.conversion",
    "compile": "kernel.kernel",
    "cp": "algorithms.cp.decompose",
    "cumulant": "algorithms.moments.tensors",
    "einsum": "algorithms.einsum",
    "emulator": "emulator",
    "evaluate": "kernel.kernel",
    "gcp": "algorithms.gcp.decompose",
    "fold": "algorithms.tenalg.reshaping",
    "grad": "kernel.gradients",
    "hadamard": "algorithms.tenalg.products",
    "khatri_rao": "algorithms.tenalg.products",
    "kronecker": "algorithms.tenalg.products",
    "kurtosis_vectors": "algorithms.moments.kurtosis",
    "load": "kernel.loaded",
    "mode_dot": "algorithms.tenalg.contractions",
    "moment": "algorithms.moments.tensors",
    "mttkrp": "algorithms.operations",
    "multi_mode_dot": "algorithms.tenalg.contractions",
    "procrustes": "algorithms.tenalg.proximal",
    "read": "algorithms.files",
    "power_method": "algorithms.tucker.power",
    "reference": "kernel.oracle",
    "robust_pca": "algorithms.tucker.robust",
    "soft_thresholding": "algorithms.tenalg.proximal",
    "sparse": "storage.tensor",
    "svd_thresholding": "algorithms.tenalg.proximal",
    "tenalg": "tenalg",
    "tensordot": "algorithms.axes",
    "torch_function": "kernel.autograd",
    "transpose": "algorithms.axes",
    "ttm": "algorithms.operations",
    "ttv": "algorithms.operations",
    "tucker": "algorithms.tucker.decompose",
    "unfold": "algorithms.tenalg.reshaping",
    "use_in_tensorly": "algorithms.tenalg.backend",
    "write": "algorithms.files",
}

__all__ = [
    "CPU",
    "MPI",
    "WSE",
    "CPModel",
    "DistributedTensor",
    "Error",
    "Kernel",
    "LoadedKernel",
    "MomentAccumulator",
    "Plan",
    "Profile",
    "Results",
    "RobustParts",
    "SparseTensor",
    "Spec",
    "SymmetricTensor",
    "TuckerModel",
    "asarray",
    "compile",
    "cp",
    "cumulant",
    "einsum",
    "emulator",
    "evaluate",
    "fold",
    "gcp",
    "grad",
    "hadamard",
    "khatri_rao",
    "kronecker",
    "kurtosis_vectors",
    "load",
    "mode_dot",
    "moment",
    "mttkrp",
    "multi_mode_dot",
    "power_method",
    "procrustes",
    "read",
    "reference",
    "robust_pca",
    "soft_thresholding",
    "sparse",
    "svd_thresholding",
    "tenalg",
    "tensordot",
    "torch_function",
    "transpose",
    "ttm",
    "ttv",
    "tucker",
    "unfold",
    "use_in_tensorly",
    "write",
]

if TYPE_CHECKING:
    from tcompiler import emulator, tenalg
    from tcompiler.algorithms.accumulator import MomentAccumulator
    from tcompiler.algorithms.axes import tensordot, transpose
    from tcompiler.algorithms.cp.decompose import cp
    from tcompiler.algorithms.einsum import einsum
    from tcompiler.algorithms.files import read, write
    from tcompiler.algorithms.gcp.decompose import gcp
    from tcompiler.algorithms.models.cp import CPModel
    from tcompiler.algorithms.models.tucker import TuckerModel
    from tcompiler.algorithms.moments.kurtosis import kurtosis_vectors
    from tcompiler.algorithms.moments.tensors import cumulant, moment
    from tcompiler.algorithms.operations import mttkrp, ttm, ttv
    from tcompiler.algorithms.tenalg.backend import use_in_tensorly
    from tcompiler.algorithms.tenalg.contractions import mode_dot, multi_mode_dot
    from tcompiler.algorithms.tenalg.products import hadamard, khatri_rao, kronecker
    from tcompiler.algorithms.tenalg.proximal import procrustes, soft_thresholding, svd_thresholding
    from tcompiler.algorithms.tenalg.reshaping import fold, unfold
    from tcompiler.algorithms.tucker.decompose import tucker
    from tcompiler.algorithms.tucker.power import power_method
    from tcompiler.algorithms.tucker.robust import RobustParts, robust_pca
    from tcompiler.backends.cpu.target import CPU
    from tcompiler.backends.mpi.tensor import DistributedTensor
    from tcompiler.errors import Error
    from tcompiler.kernel.autograd import torch_function
    from tcompiler.kernel.conversion import asarray
    from tcompiler.kernel.explained import Plan
    from tcompiler.kernel.gradients import grad
    from tcompiler.kernel.kernel import Kernel, compile, evaluate
    from tcompiler.kernel.loaded import LoadedKernel, load
    from tcompiler.kernel.oracle import reference
    from tcompiler.kernel.ranks import MPI
    from tcompiler.kernel.results import Profile, Results
    from tcompiler.kernel.spec import Spec
    from tcompiler.kernel.wse import WSE
    from tcompiler.storage.symmetric import SymmetricTensor
    from tcompiler.storage.tensor import SparseTensor, sparse


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tcompiler' has no attribute {name!r}")
    with _no_fork(), _without_collecting():
        home = _import_module(f"tcompiler.{_HOMES[name]}")
    value = globals()[name] = home if name == _HOMES[name] else getattr(home, name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
