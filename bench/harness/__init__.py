"""Runs workloads with each tool in a process of its own, and reports the times."""
