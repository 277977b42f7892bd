"""The kernel IR: typed scalar values in SSA form, with structured control flow."""
