"""The Python door: `jit`, `omp`, and what connects NumPy arrays and kernels to the runtime."""
