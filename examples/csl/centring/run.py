"""Take the mean off each row of random vectors, check the result, and read the timestamps."""

import argparse
import json
from pathlib import Path

import numpy as np
from cerebras.sdk.runtime.sdkruntimepybind import MemcpyDataType, MemcpyOrder, SdkRuntime
from cerebras.sdk.sdk_utils import calculate_cycles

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

W, H, N = (int(params[key]) for key in ("W", "H", "N"))
vectors = np.random.default_rng(0).random((H, W, N), np.float32)
centred, times = np.zeros(vectors.size, np.float32), np.zeros(H * W * 3, np.uint32)

runtime = SdkRuntime(name)
runtime.load()
runtime.run()
runtime.memcpy_h2d(runtime.get_id("v"), vectors.ravel(), 0, 0, W, H, N, **how)
runtime.launch("centre", nonblock=False)
runtime.memcpy_d2h(centred, runtime.get_id("v"), 0, 0, W, H, N, **how)
runtime.memcpy_d2h(times, runtime.get_id("times"), 0, 0, W, H, 3, **how)
runtime.stop()

expected = vectors - vectors.mean(axis=1, keepdims=True, dtype=float)
np.testing.assert_allclose(centred, expected.ravel(), atol=1e-5)
slowest = max(calculate_cycles(pair) for pair in times.reshape(-1, 3))
print(f"The slowest PE took {slowest} cycles, and the result agrees with NumPy's.")
