"""OpenMP offloading for Python loops."""
