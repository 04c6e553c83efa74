"""The graph of a step: its nodes and operations, a printer and a verifier."""
