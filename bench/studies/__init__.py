"""Measurements of one question each, run as `python -m bench.studies.NAME`."""
