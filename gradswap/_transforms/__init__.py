"""The route under torch.func, forward mode, torch.compile and export."""
