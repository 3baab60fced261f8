"""The losses in torch's autograd."""
