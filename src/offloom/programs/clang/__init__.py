"""Clang's door: the `__tgt_*` entry points, as calls of the runtime."""
