"""What a variable may hold when it differs between steps or paths."""
