"""What a rolled loop goes through: sequences, generators, and the builtins that make or consume them."""
