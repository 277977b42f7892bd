"""Compiled programs: reading them, and running them on the runtime."""
