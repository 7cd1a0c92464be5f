"""Shapes fused loop nests for a CPU's threads, caches and vector lanes."""
