"""Facts about torch's tensors: their memory and shards. It knows no graph."""
