"""Keeps the files that users have pickled readable after a class moves.

A pickle stores the module and the name of each class. When you move or rename one that a user may have pickled (a
`TokenStream`, a callback, a result or a decorator), add its old place here.
"""

import sys

# Old module, old name, and the new module and name. All are within the package.
MOVED = {
    "_checkpoints.outcomes": {
        name: f"_checkpoints.results.{name}" for name in ("CheckpointError", "Loaded", "Written")
    },
    "_devices": {name: f"_api.devices.{name}" for name in ("Device", "Devices", "Process")},
    "_epochs": {"Epochs": "_frameworks.epoch_monitor.EpochMonitor", "Guard": "_patches.temporary.ErrorGuard"},
    "_fitting": {"_NoSpill": "_api.no_spill._NoSpill"},
    "_freed": {"Freed": "_freeing.freed.Freed"},
    "_holders": {name: f"_api.holders.{name}" for name in ("Holder", "Holders", "Origin", "Why")},
    "_leaks": {"Grower": "_api.leaks.GrowingHolder", "Leaks": "_api.leaks.Leaks"},
    "_measuring": {name: f"_api.measure.{name}" for name in ("Measurement", "start_meter", "stop_meter")},
    "_parking": {"Moved": "_api.park.Moved"},
    "_reclaiming": {"Reclaimed": "_freeing.reclaim.Reclaimed"},
    "_recording": {"Report": "_api.record.Report"},
    "_recovering": {name: f"_api.recover.{name}" for name in ("Recovery", "_start_unseen")},
    "_tokens_epochs": {"Epochs": "_tokens.epoch_counter.EpochCounter"},
    "_tokens_mapped": {"MappedTexts": "_tokens.mapped_texts.MappedTexts"},
}


def register_old_modules() -> None:
    """Puts an empty module under each old name. It imports a class from its new place when pickle asks for it."""
    for old, places in MOVED.items():

        def find(name: str, places: dict[str, str] = places) -> object:
            if name not in places:
                raise AttributeError(name)
            from importlib import import_module

            module, _, new_name = places[name].rpartition(".")
            return getattr(import_module(f"elbowroom.{module}"), new_name)

        sys.modules[f"elbowroom.{old}"] = module = type(sys)(f"elbowroom.{old}")
        vars(module)["__getattr__"] = find
