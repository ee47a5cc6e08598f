"""The disk cache of compiled kernels: whatever state it is in, `build` gives the right image."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fp4kit
from fp4kit.backends.cuda.jit import compiler
from fp4kit.backends.cuda.jit.compiler import Source, build, cache_folder, compile_source

pytest.importorskip("cuda.bindings.nvrtc")

TARGET = "sm_90a"
KERNEL = 'extern "C" __global__ void answer(int* out) { *out = VALUE; }\n'
# Says that it is ready, waits to be told, and builds each value's kernel.
BUILDER = f"""
import hashlib, pathlib, sys
from fp4kit.backends.cuda.jit.compiler import Source, build
print(flush=True)
input()
for value in map(int, sys.argv[2:]):
    print(hashlib.sha256(build(Source(pathlib.Path(sys.argv[1]), "#define VALUE %d" % value), "{TARGET}")).hexdigest())
print("cuda.bindings.nvrtc" in sys.modules)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "not" / "yet" / "there"
    monkeypatch.setenv("FP4KIT_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def source(tmp_path):
    (tmp_path / "answer.cu").write_text(KERNEL)
    return Source(tmp_path / "answer.cu", "#define VALUE 1")


@pytest.fixture
def image(source):
    return compile_source(source, TARGET)[0]


@pytest.fixture
def compiled(monkeypatch):
    """The sources that `build` has compiled."""
    sources = []

    def counted(source, target):
        sources.append(source)
        return compile_source(source, target)

    monkeypatch.setattr(compiler, "compile_source", counted)
    return sources


def _race(count, source, values):
    """The lines that each of `count` processes prints."""
    command = [sys.executable, "-c", BUILDER, source.path, *map(str, values)]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"PYTHONPATH": str(Path(fp4kit.__file__).parents[1])}
    processes = [subprocess.Popen(command, env=environment, **options) for _ in range(count)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    outputs = [process.communicate(timeout=300)[0].split() for process in processes]
    assert [process.returncode for process in processes] == [0] * count
    return outputs


def test_a_missing_folder_is_made_and_a_hit_compiles_nothing(folder, source, image, compiled):
    assert build(source, TARGET) == build(source, TARGET) == image
    assert compiled == [source]
    assert len(list(folder.iterdir())) == 1


def test_a_folder_that_cannot_be_made(folder, source, image, compiled):
    folder.parent.parent.write_text("a regular file")
    assert build(source, TARGET) == build(source, TARGET) == image
    assert len(compiled) == 2


def test_a_read_only_folder_still_serves(folder, source, image, compiled):
    other = Source(source.path, "#define VALUE 2")
    build(source, TARGET)
    folder.chmod(0o555)  # This does not stop root, for whom the tests on either side stand in.
    try:
        assert build(source, TARGET) == image
        assert build(other, TARGET) == compile_source(other, TARGET)[0]
    finally:
        folder.chmod(0o755)
    assert compiled == [source, other]


def test_an_entry_that_cannot_be_replaced_leaves_no_litter(folder, source, image):
    build(source, TARGET)
    (entry,) = folder.iterdir()
    entry.unlink()
    entry.mkdir()
    assert build(source, TARGET) == image
    assert list(folder.iterdir()) == [entry]


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda stored: b"", id="empty"),
        pytest.param(lambda stored: stored[:7], id="stub"),
        pytest.param(lambda stored: stored[:-1], id="truncated"),
        pytest.param(lambda stored: stored + b"\0", id="extended"),
        pytest.param(lambda stored: bytes(len(stored)), id="zeroed"),
        pytest.param(lambda stored: stored[:500] + bytes([stored[500] ^ 1]) + stored[501:], id="one_bit"),
    ],
)
def test_a_damaged_entry_is_built_again_and_mended(folder, source, image, compiled, damage):
    build(source, TARGET)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert build(source, TARGET) == build(source, TARGET) == image
    assert len(compiled) == 2


def test_the_key_covers_all_that_changes_the_image(folder, source, compiled, monkeypatch):
    edited = source.path.parent / "edited" / source.path.name
    edited.parent.mkdir()
    edited.write_text(KERNEL.replace("=", "+="))
    sources = (source, Source(source.path, "#define VALUE 2"), Source(edited, source.config))
    images = [*(build(each, TARGET) for each in sources), build(source, "sm_80"), build(source, "compute_80")]
    assert len(set(images)) == len(images)

    headers = compiler._headers() | {"common/common.cuh": "// Edited.\n"}
    monkeypatch.setattr(compiler, "_headers", lambda: headers)
    build(source, TARGET)
    monkeypatch.setattr("torch.version.cuda", "0.0")
    build(source, TARGET)
    assert len(compiled) == len(list(folder.iterdir())) == len(images) + 2


def test_a_failure_gives_the_compilers_message_and_stores_nothing(folder, source):
    with pytest.raises(RuntimeError, match=r"(?s)answer\.cu does not compile for sm_90a.*undefined"):
        build(Source(source.path), TARGET)
    assert not folder.exists()


def test_racing_processes_agree_and_a_later_one_never_loads_the_compiler(folder, source):
    values = range(12)
    first, *others = (lines[:-1] for lines in _race(3, source, values))
    assert len(set(first)) == len(values)
    assert others == [first, first]
    assert [entry.suffix for entry in folder.iterdir()] == [".bin"] * len(values)
    assert _race(1, source, values) == [[*first, "False"]]


def test_racing_threads_agree(folder, source):
    sources = [Source(source.path, f"#define VALUE {value}") for value in range(4)]
    with ThreadPoolExecutor(8) as pool:
        images = list(pool.map(build, sources * 4, [TARGET] * 16))
    assert images == [compile_source(each, TARGET)[0] for each in sources] * 4
    assert [entry.suffix for entry in folder.iterdir()] == [".bin"] * len(sources)


@pytest.mark.parametrize("target", ["sm_100a", "sm_120", "compute_120a"])
def test_a_chip_that_nvrtc_does_not_know_gets_ptx_that_is_not_tied_to_an_older_one(source, monkeypatch, target):
    monkeypatch.setattr(compiler, "_known_capabilities", lambda: [80, 86, 89, 90])
    assert b"\n.target sm_90\n" in build(source, target)
    assert all(build(source, known).startswith(b"\x7fELF") for known in ("sm_89", "sm_90a"))
    monkeypatch.setattr(compiler, "_known_capabilities", lambda: [90, 100, 120])
    assert build(source, target) == compile_source(source, target)[0]


@pytest.mark.parametrize(("target", "older"), [("sm_103a", b"sm_100"), ("sm_121a", b"sm_120")])
def test_the_blackwell_chips_that_nvrtc_12_8_lacks_get_ptx_for_their_family(source, monkeypatch, target, older):
    monkeypatch.setattr(compiler, "_known_capabilities", lambda: [90, 100, 101, 120])
    assert b"\n.target %s\n" % older in build(source, target)


def test_where_the_folder_is(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    assert cache_folder() == folder
    monkeypatch.delenv("FP4KIT_CACHE_DIR")
    assert cache_folder() == tmp_path / "caches" / "fp4kit"
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert cache_folder() == tmp_path / ".cache" / "fp4kit"
