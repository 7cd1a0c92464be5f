"""Tells the user where a NaN came from, what widens a dtype and what a loop saves."""
