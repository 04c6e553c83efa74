"""Loads a checkpoint, as one pipeline. Everything is checked before anything is changed.

1. Read the source into the neutral `Checkpoint`: `from_gradtx.py` or `from_torch.py`.
2. Match its groups, parameters and stages to the optimizer's: `matching.py`.
3. Convert the hyperparameters and the state: `hyperparameters.py`, `converting.py` and `shared_state.py`.
4. Report each mismatch, which the options may make an error: `mismatches.py`.
5. Commit all at once: `committing.py`.
"""
