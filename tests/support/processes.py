"""Running Python in other processes, which find the package and these helpers."""

import os
import subprocess
import sys
from pathlib import Path

import fp4kit

TWO_RANKS = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")


def run_python(*arguments):
    """The standard output."""
    folders = [str(Path(fp4kit.__file__).parents[1]), str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    changes = {"PYTHONPATH": os.pathsep.join(filter(None, folders)), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | changes, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-6000:]
    return result.stdout
