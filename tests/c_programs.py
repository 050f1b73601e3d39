"""C programs that call an exported kernel on given operands, and print its first result."""

import shutil
import subprocess

import numpy as np
import pytest

import tcompiler as tc

_PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
#include "kernel.h"

{declarations}
static void walk(const tc_tensor *t, int64_t depth, int64_t parent, int64_t *cell) {{
    if (depth == t->depth) {{
        for (int mode = 0; mode < t->order; mode++) printf("%lld ", (long long)cell[mode]);
        printf("%.17g\\n", ((double *)t->values)[parent]);
        return;
    }}
    const tc_level *level = &t->levels[depth];
    int64_t first = parent, stop = parent + 1, extent = t->shape[level->mode];
    if (level->kind == TC_DENSE) first = parent * extent, stop = first + extent;
    if (level->kind == TC_COMPRESSED) first = level->starts[parent], stop = level->starts[stop];
    for (int64_t node = first; node < stop; node++) {{
        const int32_t *coordinates = level->coordinates;
        cell[level->mode] = level->kind == TC_DENSE ? node - first : coordinates[node];
        walk(t, depth + 1, node, cell);
    }}
}}

int main(void) {{
    tc_tensor operands[kernel_operands] = {{{operands}}}, result = {result};
    tc_options options = {{.threads = 3}};
    tc_report report;
    int64_t cell[8];
    {setup}
    int status = kernel_workspace(operands, &options, &report);
    options.workspace = malloc(options.workspace_bytes = report.workspace_bytes);
    {change}
    if (status || (status = kernel_run(operands, &result, &options, &report))) {{
        fputs(report.message, stderr);
        return status;
    }}
    if (result.depth) walk(&result, 0, 0, cell);
    for (int n = 0; n < {cells}; n++) printf("%.17g\\n", ((double *)result.values)[n]);
    kernel_release(&result);
    for (int n = 0; n < kernel_operands; n++) kernel_release(&operands[n]);
    return 0;
}}
"""


def needs(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


def _array(kind, values):
    return f"({kind}[]){{{', '.join(map(repr, np.ravel(values).tolist()))}}}"


def _record(tensor):
    """A sparse matrix is CSR, and another sparse tensor COO in reverse order."""
    head = f"TC_FLOAT64, {tensor.ndim}, {_array('int64_t', tensor.shape)}"
    if not isinstance(tensor, tc.SparseTensor):
        return f"{{{head}, {_array('double', tensor)}}}"
    step = 1 if tensor.ndim == 2 else -1
    levels = [
        f".mode = {mode}, .kind = {'TC_SINGLETON' if mode else 'TC_COMPRESSED'}, "
        f".count = {tensor.nnz}, .coordinates = {_array('int32_t', column[::step])}"
        for mode, column in enumerate(tensor.coords)
    ]
    if tensor.ndim == 2:
        starts = _array("uint32_t", np.searchsorted(tensor.coords[0], range(tensor.shape[0] + 1)))
        leaves = levels[1].replace("TC_SINGLETON", "TC_COMPRESSED")
        levels = [".kind = TC_DENSE", f"{leaves}, .starts = {starts}"]
    listed = f"(tc_level[]){{{', '.join(f'{{{level}}}' for level in levels)}}}"
    values = _array("double", tensor.values[::step])
    return f"{{{head}, {values}, .depth = {tensor.ndim}, .levels = {listed}}}"


def build(folder, linked, operands, like, compiler="gcc", declarations="", setup="", change=""):
    """`like` has the result's shape and kind. `setup` and `change` are statements of `main`."""
    needs(compiler)
    is_sparse = isinstance(like, tc.SparseTensor)
    listed = (f"[kernel_operand_{name}] = {_record(tensor)}" for name, tensor in operands.items())
    (folder / "main.c").write_text(
        _PROGRAM.format(
            declarations=declarations,
            operands=", ".join(listed),
            result="{0}" if is_sparse else _record(np.full(like.shape, -1.0)),
            cells=0 if is_sparse else like.size,
            setup=setup,
            change=change,
        )
    )
    flags = ["-std=c99", "-Wall", "-Werror", "-pedantic", f"-I{linked.parent}"]
    flags += [f"-Wl,-rpath,{linked.parent}", "-Wl,--fatal-warnings", "-lm", "-pthread"]
    subprocess.run([compiler, "main.c", linked, *flags], cwd=folder, check=True, timeout=300)
    return folder / "a.out"


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def printed(like, *command):
    """The result, as a dense array."""
    done = run(*command)
    assert done.returncode == 0, done.stderr
    table = np.loadtxt(done.stdout.splitlines())
    if not isinstance(like, tc.SparseTensor):
        return table.reshape(like.shape)
    return tc.sparse(table[:, :-1].T.astype(int), table[:, -1], like.shape).to_dense()
