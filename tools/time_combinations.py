"""Times `linear` with every kind of operand on Llama-3-8B's layers, relative to prepared weights and plain bf16 x."""

import argparse
import functools
import statistics
from dataclasses import replace

import torch
from plan_problems import PREPARED
from time_plans import random_weights

import fp4kit
from fp4kit.backends.cuda.plan.chip import H100
from fp4kit.backends.cuda.plan.planner import choose_plan
from fp4kit.bench.harness.measure import each_row_within, measure, truth
from fp4kit.bench.suites import layers
from support.cases import Case
from support.precompile import precompile

BATCH = 4
KINDS = {
    "bf16": {},
    '"fp8"': {"activations": "fp8"},
    '"mxfp4"': {"activations": "mxfp4"},
    '"mxfp4", from fp16': {"activations": "mxfp4", "x": torch.float16},
    '"nvfp4"': {"activations": "nvfp4"},
    "packed MXFP4": {"x": "mxfp4"},
    "packed NVFP4": {"x": "nvfp4"},
    f"bf16, the weight as a batch of {BATCH}": {"batch": BATCH},
    "bf16, the weight unprepared": {"layout": "plain"},
}


def make_case(m, n, k, prepared, kind):
    case = replace(Case(m, n, k, *prepared), **KINDS[kind])
    return replace(case, n=n // case.batch)


def time_case(case):
    plain, weights = random_weights(case.shape(case.n, case.k), case.format, case.layout)
    x = torch.randn(case.shape(case.m, case.k), device="cuda")
    x = fp4kit.quantize(x, case.x) if case.packs_x else x.to(case.x)
    bound = layers.FP8_BOUND if case.activations == "fp8" else layers.BOUNDS[case.out_dtype]
    calls = [functools.partial(fp4kit.linear, x, weight, activations=case.activations) for weight in weights]
    timing = measure(calls.copy, x.device, each_row_within(truth(x, plain, case.activations), bound))
    if timing.problem:
        raise RuntimeError(f"{case}: {timing.problem}")
    return timing.us


def main():
    argparse.ArgumentParser(description=f"{__doc__} Without a GPU it only fills the disk cache.").parse_args()
    cases = {
        (prepared[0], shape, kind, m): make_case(m, *shape, prepared, kind)
        for prepared in PREPARED
        for shape in layers.SHAPES
        for kind in KINDS
        for m in layers.ROWS
    }
    precompile([(case, choose_plan(case.problem(), H100)) for case in cases.values()], H100)
    if not torch.cuda.is_available():
        return
    times = {key: time_case(case) for key, case in cases.items()}

    def mean(format, kind, m):
        return statistics.geometric_mean(times[format, shape, kind, m] for shape in layers.SHAPES)

    print(f"{torch.cuda.get_device_name()}, M = {layers.ROWS}")
    for format, _ in PREPARED:
        for kind in KINDS:
            ratios = (f"{mean(format, kind, m) / mean(format, 'bf16', m):.2f}" for m in layers.ROWS)
            print(f"{format}  {kind:34}", *ratios)


if __name__ == "__main__":
    main()
