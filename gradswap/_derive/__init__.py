"""From a hot backward pass to the program that one would write by hand."""
