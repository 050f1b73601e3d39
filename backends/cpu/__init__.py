"""The CPU back end: numba source with vector intrinsics, run on a thread pool."""
