"""Finite differences that choose their own steps, on flat float64 arrays."""
