"""The `offloom` command."""
