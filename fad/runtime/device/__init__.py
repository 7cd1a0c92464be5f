"""Calls whose arrays are on a GPU."""
