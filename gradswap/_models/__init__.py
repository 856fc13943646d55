"""Working on a model whose code stays as it is: `find_cuts`, `override` and `apply`."""
