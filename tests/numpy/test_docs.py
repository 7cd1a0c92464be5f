"""The manual's table of supported functions is the one that the code gives."""

import runpy
from pathlib import Path


def test_the_table_of_functions_is_current():
    generator = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "numpy_table.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "Run python docs/numpy_table.py"
