"""The digits example."""

import re
import sys

import pytest

from fad.examples import digits


def test_it_shows_progress_and_reaches_96_percent(capsys):
    digits.main([])
    *progress, last = capsys.readouterr().out.splitlines()
    assert sum(line.startswith("epoch") for line in progress) == 30
    assert float(re.fullmatch(r"held-out accuracy: ([\d.]+)%", last)[1]) >= 96


def test_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(SystemExit, match="pip install scikit-learn"):
        digits.main([])
