"""NumPy's functions that make, index, rearrange and sort arrays."""
