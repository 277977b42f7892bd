"""The constructs in a function, and what becomes of each variable in them. No types are known yet."""
