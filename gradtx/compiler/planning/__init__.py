"""From a graph to passes and kernels."""
