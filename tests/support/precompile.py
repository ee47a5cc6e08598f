"""Filling the kernels' disk cache on all cores, which needs no GPU."""

import itertools
import os
from concurrent.futures import ProcessPoolExecutor

from fp4kit.backends.cuda.compiler import build
from fp4kit.backends.cuda.products import product_launches


def precompile(pairs, chip, other_launches=()):
    """The kernels of each (case, plan) in `pairs`, and those of `other_launches`."""
    products = (launch for case, plan in pairs for launch in product_launches(case.problem(), plan, chip))
    sources = {launch.source for launch in itertools.chain(products, other_launches)}
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        images = list(pool.map(build, sources, itertools.repeat(chip.target)))
    print(f"{len(images)} kernels for {chip.target} are in the cache", flush=True)
