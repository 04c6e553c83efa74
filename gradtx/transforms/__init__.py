"""The transforms that ship with gradtx, one behaviour to a file."""
