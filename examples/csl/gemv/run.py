"""Multiply a random matrix by a vector on the mesh, and check the product."""

import argparse
import json
from pathlib import Path

import numpy as np
from cerebras.sdk.runtime.sdkruntimepybind import MemcpyDataType, MemcpyOrder, SdkRuntime

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--name", help="the folder that the compiler wrote")
name = parser.parse_args().name
params = json.loads(Path(name, "out.json").read_text())["params"]
how = {
    "streaming": False,
    "data_type": MemcpyDataType.MEMCPY_32BIT,
    "order": MemcpyOrder.ROW_MAJOR,
    "nonblock": False,
}

W, H, rows, columns = (int(params[key]) for key in ("W", "H", "rows", "columns"))
rng = np.random.default_rng(0)
A = rng.random((H * rows, W * columns), np.float32)
x = rng.random(W * columns, np.float32)
y = np.zeros(H * rows, np.float32)
blocks = A.reshape(H, rows, W, columns).transpose(0, 2, 3, 1).ravel()

runtime = SdkRuntime(name)
runtime.load()
runtime.run()
runtime.memcpy_h2d(runtime.get_id("A"), blocks, 0, 0, W, H, rows * columns, **how)
runtime.memcpy_h2d(runtime.get_id("x"), x, 0, 0, W, 1, columns, **how)
runtime.launch("multiply", nonblock=False)
runtime.memcpy_d2h(y, runtime.get_id("y"), W - 1, 0, 1, H, rows, **how)
runtime.stop()

np.testing.assert_allclose(y, A.astype(float) @ x, rtol=1e-5)
print(f"The product of {H * rows} x {W * columns} agrees with NumPy's.")
