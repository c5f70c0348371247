"""What a compiled kernel is made of, and how it is printed."""
