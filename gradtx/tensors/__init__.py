"""Facts about torch's tensors: their axes, memory and shards. It knows no graph."""
