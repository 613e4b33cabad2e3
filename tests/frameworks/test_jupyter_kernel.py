"""The extension in a real Jupyter kernel."""

import sys

from conftest import ROOT, needs

needs("nbclient", "fastai")


def test_the_example_notebook_runs(shell, device):
    source = f"""
import nbclient, nbformat
notebook = nbclient.execute(nbformat.read({str(ROOT / "examples/notebook.ipynb")!r}, 4), timeout=200)
outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
errors = [output for output in outputs if output.output_type == "error"]
assert [error.ename for error in errors] == ["OutOfMemoryError", "KeyboardInterrupt"], errors
assert "(input 8×3×400×400)" in errors[0].evalue and "This step is too big" in errors[0].evalue, errors[0].evalue
pages = "".join(output.get("data", {{}}).get("text/html", "") for output in outputs)
assert "<svg" in pages and ">Out[5]" in pages, pages
"""
    shell.call(sys.executable, shell.write(source))


def test_rounds_of_failures_and_real_interrupts_leave_nothing(shell, device):
    source = f"""
import sys
sys.path.append({str(ROOT / "bench")!r})
from notebook import ENDLESS, TOO_BIG, rounds
run = rounds(3, has_extension=True)
assert run["errors"] == ["OutOfMemoryError", "KeyboardInterrupt"] * 3 and run["retry"] is None, run
assert run["last"] == run["first"] and max(run[TOO_BIG] + run[ENDLESS]) < run["first"] + 2**16, run
"""
    shell.call(sys.executable, shell.write(source))


def test_a_notebook_gets_its_model_back_beside_the_kernels_own_threads(shell, device):
    source = f"""
import nbclient, nbformat
cells = '''
import time, elbowroom, torch; elbowroom.install("100MiB")
spilled = lambda: elbowroom.stats()["devices"][0]["spilled_bytes"]
burst = torch.ones(96 << 18, device="{device}")
model = torch.nn.Linear(4096, 4096, device="{device}"); assert spilled()
del burst
assert any(time.sleep(0.01) or not spilled() for _ in range(3000))
'''
nbclient.execute(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells.splitlines()))), timeout=200)
"""
    shell.call(sys.executable, shell.write(source))
