"""Sizes at run time while a function is traced: where they come from, and what each primitive does with them."""
