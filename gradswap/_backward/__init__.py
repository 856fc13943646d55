"""Rules that run in backward, on every route."""
