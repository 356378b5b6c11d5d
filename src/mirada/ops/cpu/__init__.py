"""The native back end: the kernels of csrc/."""

from mirada.ops.cpu.backend import CpuOps, instruction_sets

__all__ = ["CpuOps", "instruction_sets"]
