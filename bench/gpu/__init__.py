"""The GPU benchmark: `make gpu-bench`."""
