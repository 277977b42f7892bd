"""The values that translation passes around, and the IR that is built from them. Nothing here reads Python."""
