"""The workloads of `python -m bench`."""
