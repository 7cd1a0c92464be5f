"""What runs when hooked code calls something."""
