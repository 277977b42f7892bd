"""The GPU benchmark: `make gpu-check`."""
