"""The engine on JAX, for a TPU. Nothing outside this folder imports JAX."""
