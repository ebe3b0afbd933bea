"""The engines that can take a training step, a folder each. `base.py` says what one provides."""
