"""A CUDA file with its headers inlined for one chip, and without the declarations that its kernel never names.

This reads lines and not C++, which is enough for sources that clang-format has laid out. It goes by names alone, so it
keeps every overload of a function that is used, and a wrong removal would fail to compile.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_COMMENT_OR_STRING = re.compile(r'//.*|"(?:\\.|[^"\\])*"')
_TEMPLATE = re.compile(r"\s*template <.*>\s*\n")
# Data members, constructors, assertions and kernels match none of these, and so they always stay.
_NAMED = re.compile(
    r"\s*(?:#define (\w+)|(?:struct|enum class|using) (\w+)|(?:static )?constexpr [\w:]+ (\w+)(?:<.*?>|\[.*?\])? ="
    r"|DEVICE (?!explicit )[^(=]+[ *&](\w+)\()"
)
_TEMPLATED = re.compile(r"template <.*>\n.*")
_SAME = re.compile(r"(?<!bool )kSame<[\w:]+, (\w+)>")
_SETTLED = re.compile(
    r"(?m)^( +)if constexpr \((?P<value>true|false)\) \{\n(?P<then>(?:\1 .*\n)*)"
    r"\1\}(?: else \{\n(?P<otherwise>(?:\1 .*\n)*)\1\})?\n"
)
_KERNEL = re.compile(r'extern "C" __global__ void\s+__launch_bounds__\(.*?\)\s+(?=\w+\(const Params)', re.DOTALL)


def _holds(condition: str, capability: int) -> bool | None:
    """None if the entry's compiler must decide. An entry for Blackwell is always built for that one chip."""
    match = re.fullmatch(r"__CUDA_ARCH__ >= (\d+)( && .*)?", condition)
    if match and 10 * capability < int(match[1]):
        return False
    return True if match and (not match[2] or "__CUDA_ARCH_SPECIFIC__" in match[2]) else None


def _inlined(path: Path, headers: Path, capability: int, seen: set[Path]) -> Iterator[str]:
    """A header's own introduction is left out, as most of what it describes will be. A kernel's follows its headers."""
    text = re.sub(r"(?<=&& )\\\n *", "", path.read_text(encoding="utf-8"))
    body = re.sub(r"\A(?://.*\n)*", "", text)
    introduction = "" if path.suffix == ".cuh" else "\n" + text.removesuffix(body)
    conditions: list[bool | None] = []
    for line in body.splitlines(keepends=True):
        match line.partition("//")[0].strip().split(maxsplit=1):
            case ["#if", condition]:
                conditions.append(_holds(condition, capability))
                is_kept = conditions[-1] is None
            case ["#else"]:
                is_kept = conditions[-1] is None
                conditions[-1] = None if is_kept else not conditions[-1]
            case ["#endif"]:
                is_kept = conditions.pop() is None
            case ["#include", name]:
                is_kept, header = False, headers / name.strip('"')
                if header not in seen:
                    seen.add(header)
                    yield from _inlined(header, headers, capability, seen)
            case words:
                is_kept = words != ["#pragma", "once"]
        if is_kept and False not in conditions:
            yield introduction + line
            introduction = ""


def _without_settled_branches(text: str, reached: set[str]) -> str:
    """A type that only ever stands in a `kSame` is the same as no other."""
    text = _SAME.sub(lambda match: match[0] if match[1] in reached else "false", text)
    for name, value in re.findall(r"(?m)^constexpr bool (\w+) = (true|false);", _TEMPLATED.sub("", text)):
        if text.count(f"constexpr bool {name} =") == 1:
            text = re.sub(rf"(?<=if constexpr \(){name}(?=\)| &&)", value, text)
    text = re.sub(r"(?<=if constexpr \()false && .*(?=\) \{\n)", "false", text)
    text = re.sub(r"(?<== )false \? [^;?]* : ", "", text)

    def taken(match: re.Match[str]) -> str:
        return re.sub("(?m)^  ", "", match["then" if match["value"] == "true" else "otherwise"] or "")

    return _SETTLED.sub(taken, text)


@dataclass(eq=False)
class _Declaration:
    """Its lines, with the comments above them. A struct has its members between `head` and `tail`."""

    head: str
    members: list[_Declaration]
    tail: str = ""

    @property
    def name(self) -> str | None:
        match = _NAMED.match(_TEMPLATE.sub("", _COMMENT_OR_STRING.sub("", self.head)))
        return match[match.lastindex or 0] if match else None

    @property
    def words(self) -> set[str]:
        return set(re.findall(r"\w+", _COMMENT_OR_STRING.sub("", self.head)))


def _declaration(lines: list[str]) -> _Declaration:
    opening = next((i for i, line in enumerate(lines) if re.match(r"struct .*\{$", line)), None)
    if opening is None:
        return _Declaration("".join(lines), [])
    return _Declaration("".join(lines[: opening + 1]), list(_declarations(lines[opening + 1 : -1])), lines[-1])


def _declarations(lines: list[str]) -> Iterator[_Declaration]:
    start = depth = 0
    for index, line in enumerate(lines):
        code = _COMMENT_OR_STRING.sub("", line).strip()
        depth += sum(map(code.count, "({")) - sum(map(code.count, ")}"))
        if depth == 0 and (code.endswith((";", "}", "private:")) or code.startswith("#")):
            yield _declaration(lines[start : index + 1])
            start = index + 1


def _reached(declarations: list[_Declaration]) -> list[_Declaration]:
    reached: list[_Declaration] = []
    words: set[str | None] = {None}
    waiting = [(each.name, each) for each in declarations]
    while found := [each for name, each in waiting if name in words]:
        reached += found
        words.update(*(each.words for each in found))
        waiting = [pair for pair in waiting if pair[1] not in found]
        waiting += [(member.name, member) for each in found for member in each.members]
    return reached


def _text(declarations: list[_Declaration], reached: list[_Declaration]) -> str:
    """A blank line that set a group apart stays, although the group's first declaration may not."""
    return "".join(
        each.head + _text(each.members, reached).strip("\n") + "\n" * bool(each.members) + each.tail
        if each in reached
        else "\n" * each.head.startswith("\n")
        for each in declarations
    )


def _pruned(text: str) -> str:
    declarations = list(_declarations(text.splitlines(keepends=True)))
    return _text(declarations, _reached(declarations))


def flatten_cuda(path: Path, headers: Path, capability: int) -> str:
    """A kernel that takes `Params` becomes a device function, as torch's launcher cannot pass a struct."""
    text = _pruned(_KERNEL.sub("DEVICE void ", "".join(_inlined(path, headers, capability, set()))))
    named = re.findall(r"\w+", _COMMENT_OR_STRING.sub("", _pruned(_SAME.sub("false", text))))
    text = re.sub(r"\{\s+\};", "{};", _pruned(_without_settled_branches(text, set(named))))
    return re.sub(r"\n{3,}", "\n\n", text).strip("\n") + "\n"
