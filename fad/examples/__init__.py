"""Whole programs: digits, cifar10, fit_ode and hmc. Run each with `python -m fad.examples.NAME`."""
