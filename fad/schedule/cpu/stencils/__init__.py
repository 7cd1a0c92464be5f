"""Runs a chain of stencils as one kernel, in which each array between two of them is a few rows in the cache."""
