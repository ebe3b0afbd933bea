"""The engine on PyTorch, for CPUs and CUDA GPUs."""
