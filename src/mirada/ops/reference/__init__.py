"""The operations in plain PyTorch: the statement of what each must give, and a back end for any device."""

from mirada.ops.reference.backend import ReferenceOps

__all__ = ["ReferenceOps"]
