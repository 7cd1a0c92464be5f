"""Shapes fused loop nests as kernels for a GPU."""
