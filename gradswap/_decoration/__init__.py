"""The decorator, and what it makes."""
