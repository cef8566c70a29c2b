"""Calls every operator with bad and unusual arguments. `docs/testing.md` says how to run it alone."""
