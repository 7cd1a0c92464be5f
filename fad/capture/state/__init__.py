"""What a function reads and writes outside its arguments."""
