"""Which entries of a Jacobian can be other than zero, and how to find them all in a few sweeps."""
