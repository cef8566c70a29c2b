"""Tables behind a row cache."""
