"""What differs between vendors: copies, matrix instructions and barriers."""
