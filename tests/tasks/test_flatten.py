"""Pruning must remove what no data can reach, and nothing else."""

import pytest

from fp4kit.tasks.export.flatten.cuda import flatten_cuda
from fp4kit.tasks.export.flatten.prune import prune

PRELUDE = """
@dataclass(frozen=True)
class Plan:
    native: bool
    split: int = 1
    note: str = "gone"

    @property
    def splits(self):
        return self.split > 1

    def unused(self):
        return "gone"

PLANS = {1: Plan(True, split=2), 2: Plan(native=True, note="gone")}

def pick(flag, fixed=True):
    # This comment stays.
    if not fixed:
        return "gone"
    elif flag:
        return "first"
    else:
        return "second"

def pick_loosely(flag, fixed=True):
    return ("first" if flag else "second") if fixed else "loose"
"""
BODIES = {
    "a field that the whole table shares": 'return pick(x) if PLANS.get(x, Plan(True)).native else "gone"',
    "a field that differs": "return pick(PLANS.get(x, Plan(True)).splits)",
    "a field that only the fallback changes": "return pick(PLANS.get(x, Plan(False)).native)",
    "a replaced field": "return pick(replace(Plan(True), native=x).native)",
    "two callers": "return pick(True), pick(False), x",
    "a variable that a branch sets": "flag = False\nif x:\n    flag = True\nreturn pick(flag)",
    "one that a loop sets": "flag, y = False, 0\nfor _ in range(x):\n    y = pick(flag)\n    flag = True\nreturn y",
    "an augmented variable": "flag = 0\nflag += x\nreturn pick(flag)",
    "a late closure": "flag = False\nlater = lambda: pick(flag)\nflag = x\nreturn later()",
    "a function that is passed on": "return pick_loosely(True), list(map(pick_loosely, [x], [x > 1]))",
    "hidden keywords": 'return pick_loosely(x, **{"fixed": x > 1})',
    "hidden arguments": "return pick_loosely(*[x, x > 1])",
    "a variable with a function's name": "pick = x\nreturn pick",
    "a check whose result is unused": "unused = check(x)\nreturn x",
    "a settled operand": 'return pick(x and Plan(True).native), Plan(False).native and "gone" or x',
    "code after a return": 'if Plan(True).native:\n    return pick(x)\nreturn "gone"',
    "an emptied branch": 'if x:\n    if not Plan(True).native:\n        x = "gone"\nreturn x',
}
CHECK = "def check(x):\n    if x == 2:\n        raise ValueError\n    return x\n"


def outcomes(text):
    scope = {"__name__": __name__}
    exec(compile(f"from dataclasses import dataclass, replace\n{text}", "text", "exec"), scope)
    for x in range(4):
        try:
            yield scope["root"](x)
        except ValueError:
            yield "refused"


@pytest.mark.parametrize("case", BODIES)
def test_pruning_keeps_the_results_and_drops_the_rest(case):
    text = f"{PRELUDE}\n{CHECK}\ndef root(x):\n" + "".join(f"    {line}\n" for line in BODIES[case].splitlines())
    pruned = prune(text, "root").text
    assert list(outcomes(pruned)) == list(outcomes(text))
    assert "gone" not in pruned
    assert ("def pick(" in pruned) == ("# This comment stays." in pruned)


def test_cuda_is_inlined_once_for_its_chip_and_pruned_by_name(tmp_path):
    (tmp_path / "a.cuh").write_text(
        "#pragma once\n"
        "#if __CUDA_ARCH__ >= 900\nconstexpr bool kNew = true;\n#else\nconstexpr bool kNew = false;\n#endif\n"
        "#if __CUDACC_VER_MAJOR__ > 12\nconstexpr int kKept = 1;\n#else\nconstexpr int kKept = 2;\n#endif\n"
        "struct Pair {\n  int data;\n  DEVICE int fast() {\n    return kKept;\n  }\n"
        "  // It goes with its function.\n  DEVICE int slow() {\n    return 0;\n  }\n};\n"
    )
    (tmp_path / "k.cu").write_text(
        '#include "a.cuh"\n#include "a.cuh"\n'
        'extern "C" __global__ void k(Pair pair) {\n'
        "  if constexpr (kNew) {\n    pair.fast();\n  } else {\n    pair.slow();\n  }\n}\n"
    )
    new, old = (flatten_cuda(tmp_path / "k.cu", tmp_path, capability) for capability in (90, 80))
    assert new.count("struct Pair") == 1 and new.count("kKept =") == 2 and "int data;" in new
    assert "slow" not in new and "It goes" not in new and "kNew" not in new
    assert "pair.slow();" in old and "It goes" in old and "fast" not in old
