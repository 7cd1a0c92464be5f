"""What a rolled step does beside computing: it draws random numbers, prints, raises and enters `with` blocks."""
