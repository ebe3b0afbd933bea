"""Sweeps: short pilot runs over a grid of hyperparameters, and which of them is the best."""
