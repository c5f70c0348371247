"""The kernel families. None imports another, but `repacking` and `staging` stand above the rest."""
