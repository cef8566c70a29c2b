"""GEMMs."""
