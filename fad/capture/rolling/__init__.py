"""Compiles Python's own loops and branches as loops and branches.

`frames` runs a function block by block. `stepping` decides for each loop whether `loops` is to roll it, and
`branches` traces both arms of a test. Either runs Python on trial (`trials`), which can be undone, and finds what
has changed; `forms` makes that into the tape's values. Whatever cannot be rolled is unrolled, as if never tried.
"""
