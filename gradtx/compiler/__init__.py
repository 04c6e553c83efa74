"""Turns any chain into a few multi-tensor kernels. It knows no transform by name, and exports nothing public."""
