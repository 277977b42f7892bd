"""Stand-ins for the vendors' driver libraries, written in C against the vendors' headers."""
