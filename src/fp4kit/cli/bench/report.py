"""The parts of a report that every benchmark shares."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch

from fp4kit.bench.harness import machine
from fp4kit.bench.harness.results import Comparison
from fp4kit.bench.peers import humming_peer
from fp4kit.bench.report import tables
from fp4kit.cli.output import CommandError, note, print_json, print_table

NO_GPU = "No GPU found: this runs on the CPU, and says nothing about the speed of the GPU kernels."


def announce(device: torch.device) -> None:
    if device.type != "cuda":
        note(NO_GPU)


def print_document(device: torch.device, body: Mapping[str, object]) -> None:
    print_json(
        {"device": machine.device_name(device), "gpu": device.type == "cuda", "versions": machine.versions(), **body}
    )


def print_heading(device: torch.device) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions().items() if version)
    print(f"{machine.device_name(device)}{'' if device.type == 'cuda' else ', no GPU'}\n{versions}\n")


def print_comparisons(
    device: torch.device, comparisons: Sequence[Comparison], as_json: bool, summaries: Sequence[Comparison] = ()
) -> None:
    """`summaries` hold cases of `comparisons` again, so only their means are shown."""
    if as_json:
        body: dict[str, object] = {"comparisons": [comparison.as_json() for comparison in comparisons]}
        if means := [{key: value for key, value in each.as_json().items() if key != "cases"} for each in summaries]:
            body |= {"summary": means[0], "summaries": means}
        print_document(device, body)
    else:
        print_heading(device)
        for comparison in comparisons:
            print_table(tables.comparison_table(comparison))
        for summary in summaries:
            print_table(tables.comparison_table(summary, means_only=True))
        print(tables.LEGEND)
        if tables.has_best(comparisons):
            print(tables.BEST_LEGEND if device.type == "cuda" else tables.CPU_BEST_LEGEND)
    if device.type == "cuda" and not humming_peer.available(device):
        note("Humming is not installed. To compare with it: pip install humming-kernels")
    for comparison in comparisons:
        for problem in comparison.problems(ours=False):
            note(f"warning: {problem}")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot write '{path}': {error.strerror}") from error
    note(f"Wrote {path}")


def require_correct(comparisons: Sequence[Comparison]) -> None:
    fail_on([problem for comparison in comparisons for problem in comparison.problems(ours=True)])


def fail_on(problems: Sequence[str]) -> None:
    for problem in problems:
        note(f"failed: {problem}")
    if problems:
        raise CommandError(f"{len(problems)} of fp4kit's results failed")
