"""Each module here has `CASES`, a list of `operators.Case`, which `test_operators.py` goes through."""
