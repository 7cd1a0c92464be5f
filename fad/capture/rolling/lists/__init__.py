"""Lists that a rolled loop reads or changes, and the arrays that hold their items meanwhile."""
