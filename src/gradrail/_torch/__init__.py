"""Bridges to torch.optim: the drop-ins and `attach`."""
