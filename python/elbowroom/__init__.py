"""A GPU memory manager that slips under unmodified PyTorch.

Importing it changes nothing: call `install`, use `elbowroom run`, or set `ELBOWROOM=1`.
"""

from elbowroom._fitting import fit_batch, no_spill
from elbowroom._holders import holders, why
from elbowroom._install import install, stats
from elbowroom._leaks import leaks
from elbowroom._measuring import measure
from elbowroom._parking import park, resume

__all__ = ["fit_batch", "holders", "install", "leaks", "measure", "no_spill", "park", "resume", "stats", "why"]
