"""Records and findings, as people read them."""
