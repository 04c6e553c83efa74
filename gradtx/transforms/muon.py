"""Where pickled transforms of format 1 look for Muon."""

from gradtx.transforms.matrix.muon import muon, orthogonalize

__all__ = ["muon", "orthogonalize"]
