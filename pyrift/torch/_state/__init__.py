"""The optimizers' state, as torch tensors that librift steps in place."""
