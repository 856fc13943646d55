"""The route under plain autograd."""
