"""Functions with no reduction."""
