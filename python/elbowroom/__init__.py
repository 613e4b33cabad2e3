"""A GPU memory manager that slips under unmodified PyTorch.

Importing it changes nothing: call `install`, use `elbowroom run` or `%load_ext elbowroom`, or set `ELBOWROOM=1`.
"""

from elbowroom import _callbacks, _native
from elbowroom._api.holders import holders, why
from elbowroom._api.measure import measure
from elbowroom._api.no_spill import no_spill
from elbowroom._api.recover import recover
from elbowroom._api.stats import stats
from elbowroom._install import install
from elbowroom._pickled_names import register_old_modules as _register_old_modules

TYPE_CHECKING = False
if TYPE_CHECKING:
    from elbowroom._api.checkpoints import export, load, save
    from elbowroom._api.devices import devices, freest_device
    from elbowroom._api.fit_batch import fit_batch
    from elbowroom._api.leaks import leaks
    from elbowroom._api.park import park, resume
    from elbowroom._api.record import mark, record, report
    from elbowroom._freeing.destroy import destroy
    from elbowroom._freeing.purge import purge
    from elbowroom._freeing.reclaim import reclaim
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
    "devices": "_api.devices",
    "freest_device": "_api.devices",
    "fit_batch": "_api.fit_batch",
    "leaks": "_api.leaks",
    "park": "_api.park",
    "resume": "_api.park",
    "export": "_api.checkpoints",
    "load": "_api.checkpoints",
    "mark": "_api.record",
    "record": "_api.record",
    "report": "_api.record",
    "save": "_api.checkpoints",
    "summary": "_summary",
    "destroy": "_freeing.destroy",
    "purge": "_freeing.purge",
    "reclaim": "_freeing.reclaim",
    "load_ipython_extension": "_notebook",
    "unload_ipython_extension": "_notebook",
}
_CALLBACK_MODULES = ("fastai", "lightning", "transformers")

_native.set_callbacks(_callbacks)
_register_old_modules()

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
