"""Measures elbowroom beside PyTorch's stock allocator and `expandable_segments`, and prints Markdown tables."""

import argparse
import os
import sys

# Lets libraries ask whether there is a GPU without starting CUDA, which would rule out fork.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import fitting
import harness
import loading
import looking
import notebook
import predicting
import reading
import results
import spilling
import streams
import torch

SECTIONS = {
    "traces": fitting.traces,
    "workloads": fitting.workloads,
    "allocate": fitting.allocate,
    "prefetcher": streams.prefetcher,
    "startup": fitting.startup,
    "budgets": spilling.budgets,
    "peers": spilling.peers,
    "scenarios": spilling.scenarios,
    "holders": looking.holders,
    "origins": looking.origins,
    "recording": looking.recording,
    "notebook": notebook.notebook,
    "loading": loading.loading,
    "summary": predicting.summary,
    "tokens": predicting.tokens,
    "report": reading.report,
    "snapshot": reading.snapshot,
    "results": results.results,
}
WITHOUT_A_GPU = ("holders", "notebook", "loading", "tokens", "report", "snapshot")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--only", nargs="+", choices=harness.WORKLOADS, help="these workloads; default: all that fit")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        if not arguments.sections or not set(arguments.sections) <= set(WITHOUT_A_GPU):
            sys.exit(f"Most benchmarks need an NVIDIA GPU. These do not: {' '.join(WITHOUT_A_GPU)}")
        for section in arguments.sections:
            SECTIONS[section]([])
        return
    harness.preload()
    name, free = harness.once(harness.card)
    names = arguments.only or [name for name in harness.WORKLOADS if 1.5 * harness.peak_live(name) + 2**30 < free]
    print(f"{name}, torch {torch.__version__}")
    if not arguments.only and len(names) < len(harness.WORKLOADS):
        print("Too large for this card:", ", ".join(sorted(set(harness.WORKLOADS) - set(names))))
    harness.once(harness.build_shims)
    for section in arguments.sections or SECTIONS:
        SECTIONS[section](names)


if __name__ == "__main__":
    main()
