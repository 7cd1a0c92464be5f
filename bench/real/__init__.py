"""Whole training steps of models at their real sizes, with peak memory: `python -m bench --real`."""
