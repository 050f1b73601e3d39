"""The reference evaluator, called like a kernel."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tcompiler.frontends.parser import parse
from tcompiler.ir import reference as meaning
from tcompiler.ir.checks import operands_of, results_of
from tcompiler.ir.limits import stack_room
from tcompiler.kernel.door import refuse_distributed
from tcompiler.kernel.operands import collect, refuse_specs
from tcompiler.kernel.results import returned
from tcompiler.native.shortage import within_memory
from tcompiler.storage.copies import Copies
from tcompiler.storage.symmetric import SymmetricTensor
from tcompiler.storage.tensor import SparseTensor


@within_memory
def reference(source: str, /, *operands: Mapping[str, Any], **named: Any) -> Any:
    """What `evaluate` means, in plain dense NumPy. It is slow, and every result is an array."""
    values = reference_values(source, *operands, **named)
    return returned({name: meaning.as_array(value.data) for name, value in values.items()})


def reference_values(
    source: str, /, *operands: Mapping[str, Any], **named: Any
) -> dict[str, meaning.Value]:
    """Each result, with where it is present."""
    program = parse(source)
    given = collect(operands, named, operands_of(program))
    refuse_specs(given)
    refuse_distributed(given)
    with stack_room():
        values = meaning.evaluate(program, {name: _dense(v) for name, v in given.items()})
    return {name: values[name] for name in results_of(program)}


def _dense(operand: Any) -> meaning.Value:
    if isinstance(operand, SymmetricTensor):
        return meaning.Value(operand.to_dense())
    if not isinstance(operand, Copies):
        return meaning.Value(operand)
    tensor = SparseTensor(operand.primary)
    data, present = tensor.to_dense(), np.zeros(tensor.shape, bool)
    present[tensor.coords] = True
    return meaning.Value(data, present)
