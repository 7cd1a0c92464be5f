"""The copy of a function's code that has hooks in it, and what those hooks do."""
