"""AMD's CDNA and RDNA chips."""
