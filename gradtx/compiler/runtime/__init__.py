"""Runs a plan on real tensors."""
