"""Builds, caches and tests kernels."""
