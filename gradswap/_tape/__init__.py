"""Runs an approximation's Python on placeholders, and notes its torch calls for backward to make."""
