"""Optimizers that see a weight as a matrix: Muon, SOAP and Shampoo."""
