"""From a chain to a graph."""
