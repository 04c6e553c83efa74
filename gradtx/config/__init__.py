"""Chains as plain data, such as YAML and JSON loaders give. No text is ever imported or evaluated."""
