"""Initial value problems: the methods, the walk along a solution, and its derivatives."""
