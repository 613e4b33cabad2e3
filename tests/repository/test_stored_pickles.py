"""Pickles that were written before the package's modules moved still open."""

import sys
from pathlib import Path

from conftest import needs

# A dict of two TokenStreams, the results of three calls, and two decorators, pickled by commit 324c8c8.
STORED = Path(__file__).with_name("stored_by_324c8c8.pickle")


def test_a_pickle_opens_in_a_process_that_has_not_imported_elbowroom(shell):
    source = f"""
    import pickle
    import numpy as np
    np.arange(400, dtype=np.uint16).tofile("tokens")
    with open({str(STORED)!r}, "rb") as file:
        stored = pickle.load(file)
    import elbowroom
    new = elbowroom.TokenStream([range(100), range(100, 400)], 8, 2, seed=5)
    for name in ("listed", "mapped"):
        new.set_epoch(3)
        assert [inputs.tolist() for inputs, _ in stored[name]] == [inputs.tolist() for inputs, _ in new]
    assert stored["written"].written_bytes == 7 and stored["moved"].moved_bytes == 1
    assert stored["holders"][0].path == "kept" and stored["recover"](stored["no_spill"](len))("ab") == 2
    """
    shell.call(sys.executable, shell.write(source))


def test_a_callback_from_an_exported_learner_opens(shell):
    needs("fastai")
    shell.python(r"""
    import pickle
    stored = b"celbowroom.fastai\nMemoryCallback\n)\x81}X\x07\0\0\0_epochscelbowroom._epochs\nEpochs\n)Rsb."
    assert pickle.loads(stored)._epochs.peak_mib() == 0
    """)


def test_every_old_name_leads_to_something(shell):
    shell.python("""
    from elbowroom._pickled_names import MOVED
    for module, names in MOVED.items():
        assert all(callable(getattr(sys.modules[f"elbowroom.{module}"], name)) for name in names)
    """)
