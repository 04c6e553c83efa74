"""The graph of a step, and the operations that it is made of."""
