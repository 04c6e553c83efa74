"""Simplifies each kernel of a plan, and decides what its loops are. The printers then only print."""
