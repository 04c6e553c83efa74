"""From a graph to rounds and kernels."""
