"""Generates the Python function that recognises a call, runs its program and rebuilds its result."""
