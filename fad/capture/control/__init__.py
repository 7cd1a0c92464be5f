"""Python's side of compiled loops and branches."""
