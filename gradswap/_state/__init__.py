"""What a function reads besides its arguments, for deferring, guarding and pickling."""
