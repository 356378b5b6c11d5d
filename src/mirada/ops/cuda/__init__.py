"""The operations for NVIDIA GPUs, in PyTorch and Triton. Its modules import Triton, so a CPU never imports them."""
