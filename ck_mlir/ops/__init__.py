"""What to compute: frozen descriptions of ops, which know no target and hold no data."""
