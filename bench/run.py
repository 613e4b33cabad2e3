"""Measures elbowroom beside PyTorch's stock allocator and `expandable_segments`, and prints Markdown tables."""

import argparse
import os
import sys

# Lets libraries ask whether there is a GPU without starting CUDA, which would rule out fork.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import all_cuda
import allocating
import budgets
import diagnostics
import first_tensor
import harness
import loading
import more_workloads
import notebook
import reports
import same_results
import spilling
import streaming
import streams
import summary_and_tokens
import torch

SECTIONS = {
    "traces": allocating.traces,
    "workloads": allocating.workloads,
    "allocate": allocating.allocate,
    "prefetcher": streams.prefetcher,
    "startup": allocating.startup,
    "first_tensor": first_tensor.first_tensor,
    "budgets": budgets.budgets,
    "peers": budgets.peers,
    "compiled": budgets.compiled,
    "scenarios": spilling.scenarios,
    "large": streaming.large,
    "large_peers": streaming.large_peers,
    "all_cuda": all_cuda.all_cuda,
    "holders": diagnostics.holders,
    "origins": diagnostics.origins,
    "recording": diagnostics.recording,
    "notebook": notebook.notebook,
    "loading": loading.loading,
    "summary": summary_and_tokens.summary,
    "tokens": summary_and_tokens.tokens,
    "report": reports.report,
    "snapshot": reports.snapshot,
    "results": same_results.results,
    "compiled_results": same_results.results,
}
# The sections that have a list of workloads of their own.
OWN_WORKLOADS = {
    "large": streaming.CASES,
    "large_peers": streaming.CASES,
    "budgets": budgets.TARGETS,
    "compiled": more_workloads.COMPILED,
    "compiled_results": more_workloads.COMPILED,
}
WITHOUT_A_GPU = ("first_tensor", "holders", "notebook", "loading", "tokens", "report", "snapshot")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; default: all")
    workloads = list(harness.WORKLOADS | streaming.CASES | budgets.WORKLOADS)
    parser.add_argument("--only", nargs="+", choices=workloads, help="these workloads; default: all that fit")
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
        if own := OWN_WORKLOADS.get(section):
            SECTIONS[section]([name for name in arguments.only or own if name in own])
        else:
            SECTIONS[section]([name for name in names if name in harness.WORKLOADS])


if __name__ == "__main__":
    main()
