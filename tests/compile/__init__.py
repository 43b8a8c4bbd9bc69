"""The ops under torch.compile and torch.export."""
