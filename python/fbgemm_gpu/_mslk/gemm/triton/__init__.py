"""The GEMMs that MSLK writes in Triton."""
