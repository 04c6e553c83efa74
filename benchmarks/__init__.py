"""Times gradtx against its peers. Run `python -m benchmarks`."""
