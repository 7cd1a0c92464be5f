"""Cuts the text of a large LLVM module into modules that can be compiled side by side.

The cuts depend on the module alone, so its code is the same on any number of threads.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from llvmlite import ir

PIECE_LINES = 4000  # about a fifth of a second for LLVM
_SMALL_LINES = 200  # each piece gets its own copy of such a function, and so learns that it is pure
_GLOBAL = re.compile(r'@"([^"]+)"')


def texts(module: ir.Module) -> list[str]:
    """Modules that together define what `module` does, the longest first."""
    defined = [value for value in module.functions if value.blocks]
    if sum(len(block.instructions) for value in defined for block in value.blocks) < 2 * PIECE_LINES:
        return [str(module)]
    return sorted(_Cutter(module).pieces(), key=len, reverse=True)


class _Cutter:
    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._text = {name: str(value) for name, value in module.globals.items()}
        self._uses = {name: dict.fromkeys(_GLOBAL.findall(text)) for name, text in self._text.items()}
        self._single = dict.fromkeys(filter(self._is_single, self._text))

    def _is_single(self, name: str) -> bool:
        """Whether just one piece is to define it. Each has a copy of whatever else it uses."""
        value = self._module.globals[name]
        if isinstance(value, ir.GlobalVariable):
            return value.initializer is not None and not (value.global_constant and value.linkage)
        is_called = "noinline" in value.attributes and self._lines([name]) > _SMALL_LINES
        return bool(value.blocks) and (is_called or not value.linkage)

    def _lines(self, names: Iterable[str]) -> int:
        return sum(self._text[name].count("\n") for name in names)

    def _with_copies(self, name: str) -> list[str]:
        found = [name]
        for user in found:
            found += [used for used in self._uses[user] if used not in self._single and used not in found]
        return found

    def pieces(self) -> list[str]:
        groups: list[dict[str, None]] = [{}]
        for name in self._single:
            if self._lines(groups[-1]) >= PIECE_LINES:
                groups.append({})
            groups[-1].update(dict.fromkeys(self._with_copies(name)))
        wanted = [
            {used: None for name in group for used in self._uses[name] if used not in group}
            for group in groups
        ]
        exported = {name for names in wanted for name in names}
        return [self._piece(group, names, exported) for group, names in zip(groups, wanted, strict=True)]

    def _piece(self, own: Iterable[str], foreign: Iterable[str], exported: Collection[str]) -> str:
        shell = ir.Module(self._module.name)  # it declares what other pieces define
        shell.triple, shell.metadata = self._module.triple, self._module.metadata
        for name in foreign:
            value = self._module.globals[name]
            if isinstance(value, ir.GlobalVariable):
                ir.GlobalVariable(shell, value.value_type, name)
            else:
                ir.Function(shell, value.ftype, name).attributes.add("nounwind")
        definitions = (
            re.sub(" (internal|private) ", " ", self._text[name], count=1)
            if name in exported
            else self._text[name]
            for name in own
        )
        return "\n".join([str(shell), *definitions])
