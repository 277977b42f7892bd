"""Directive text becomes one model of constructs and clauses."""
