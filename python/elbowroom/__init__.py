"""A GPU memory manager that slips under unmodified PyTorch.

Importing it changes nothing: call `install`, use `elbowroom run` or `%load_ext elbowroom`, or set `ELBOWROOM=1`.
"""

from elbowroom._devices import devices, freest_device
from elbowroom._fitting import fit_batch, no_spill
from elbowroom._holders import holders, why
from elbowroom._install import install
from elbowroom._leaks import leaks
from elbowroom._measuring import measure
from elbowroom._parking import park, resume
from elbowroom._recovering import recover
from elbowroom._stats import stats

TYPE_CHECKING = False
if TYPE_CHECKING:
    from elbowroom._checkpoints import export, load, save
    from elbowroom._destroying import destroy
    from elbowroom._purging import purge
    from elbowroom._reclaiming import reclaim
    from elbowroom._recording import mark, record, report
    from elbowroom._summary import summary
    from elbowroom._tokens import TokenStream

__all__ = [
    "TokenStream",
    "destroy",
    "devices",
    "export",
    "fit_batch",
    "freest_device",
    "holders",
    "install",
    "leaks",
    "load",
    "mark",
    "measure",
    "no_spill",
    "park",
    "purge",
    "reclaim",
    "record",
    "recover",
    "report",
    "resume",
    "save",
    "stats",
    "summary",
    "why",
]

# Importing these would slow every start, or import torch.
_ON_FIRST_USE = {
    "TokenStream": "_tokens",
    "export": "_checkpoints",
    "load": "_checkpoints",
    "mark": "_recording",
    "record": "_recording",
    "report": "_recording",
    "save": "_checkpoints",
    "summary": "_summary",
    "destroy": "_destroying",
    "purge": "_purging",
    "reclaim": "_reclaiming",
    "load_ipython_extension": "_notebook",
    "unload_ipython_extension": "_notebook",
}
_CALLBACK_MODULES = ("fastai", "lightning", "transformers")

if not TYPE_CHECKING:

    def __getattr__(name):
        from importlib import import_module

        if name in _CALLBACK_MODULES:
            return import_module(f"elbowroom.{name}")
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'elbowroom' has no attribute {name!r}")
        return getattr(import_module(f"elbowroom.{_ON_FIRST_USE[name]}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
