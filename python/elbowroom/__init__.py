"""A GPU memory manager that slips under unmodified PyTorch.

Importing it changes nothing: call `install`, use `elbowroom run`, or set `ELBOWROOM=1`.
"""

from elbowroom._install import install, stats

__all__ = ["install", "stats"]
