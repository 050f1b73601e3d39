"""Stream a random signal through the smoothing stages, and check what comes back."""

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
    "streaming": True,
    "data_type": MemcpyDataType.MEMCPY_32BIT,
    "order": MemcpyOrder.ROW_MAJOR,
}

P, stream_in, stream_out = (int(params[key]) for key in ("P", "stream_in", "stream_out"))
signal = np.random.default_rng(0).random(200, np.float32)
smoothed = np.zeros_like(signal)

runtime = SdkRuntime(name)
runtime.load()
runtime.run()
runtime.memcpy_h2d(stream_in, signal, 0, 0, 1, 1, signal.size, nonblock=True, **how)
runtime.memcpy_d2h(smoothed, stream_out, P - 1, 0, 1, 1, signal.size, nonblock=False, **how)
runtime.stop()

expected, response = signal, 0.25 * 0.75 ** np.arange(signal.size)
for _ in range(P):
    expected = np.convolve(expected, response)[: signal.size]
np.testing.assert_allclose(smoothed, expected, rtol=1e-5)
print(f"The signal after {P} stages agrees with NumPy's.")
