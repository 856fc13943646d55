"""The protocol between rules and routes."""
