"""What a Python file binds to each name, with digests that ignore comments, layout and the version of Python."""

from __future__ import annotations

import ast
import functools
import hashlib
import importlib.util
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# These fields do not change what code does, and some exist only in newer versions of Python.
_IGNORED = frozenset({"annotation", "returns", "type_comment", "type_params", "kind", "ctx", "simple"})


class Binding(NamedTuple):
    """One statement that binds `name`, which is `Class.member` inside a class."""

    name: str
    node: Any  # a definition, the value of an assignment, or the dotted name that is imported

    def digest(self) -> str:
        node = self.node
        if isinstance(node, ast.ClassDef):  # its members are bindings of their own
            node = [node.bases, node.decorator_list]
        return hashlib.sha256(ascii((self.name, _plain(node))).encode()).hexdigest()[:8]


class Source:
    def __init__(self, path: Path, module: str) -> None:
        self.text = path.read_bytes()
        self._package = module if path.stem == "__init__" else module.rpartition(".")[0]
        self.bindings: dict[str, list[Binding]] = defaultdict(list)
        for binding in self._bindings(ast.parse(self.text).body, ""):
            self.bindings[binding.name].append(binding)

    def __iter__(self) -> Iterator[Binding]:
        return (binding for bindings in self.bindings.values() for binding in bindings)

    def function_at(self, line: int) -> Binding | None:
        """The outermost function or method whose lines, decorators included, hold `line`."""
        for binding in self:
            node = binding.node
            starts = [node, *node.decorator_list] if isinstance(node, FUNCTIONS) else []
            if starts and min(each.lineno for each in starts) <= line <= node.end_lineno:
                return binding
        return None

    def imports(self, statement: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, str]]:
        """Each name that the statement binds, and the dotted name of what it binds there."""
        for alias in statement.names:
            if isinstance(statement, ast.ImportFrom):
                origin = importlib.util.resolve_name("." * statement.level + (statement.module or ""), self._package)
                yield alias.asname or alias.name, f"{origin}.{alias.name}"
            else:
                first = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (first, first)

    def _bindings(self, statements: list[Any], prefix: str) -> Iterator[Binding]:
        for statement in statements:
            if isinstance(statement, (*FUNCTIONS, ast.ClassDef)):
                yield Binding(prefix + statement.name, statement)
                if isinstance(statement, ast.ClassDef):
                    yield from self._bindings(statement.body, f"{prefix}{statement.name}.")
            elif isinstance(statement, (ast.Import, ast.ImportFrom)):
                yield from (Binding(prefix + name, target) for name, target in self.imports(statement))
            elif isinstance(statement, (ast.Assign, ast.AnnAssign, ast.AugAssign)):
                targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
                names = (target.id for target in targets if isinstance(target, ast.Name) and statement.value)
                yield from (Binding(prefix + name, statement.value) for name in names)
            else:
                for branch in ("body", "handlers", "orelse", "finalbody"):
                    yield from self._bindings(getattr(statement, branch, []), prefix)


@functools.cache
def source_of(path: str, module: str) -> Source | None:
    try:
        return Source(Path(path), module)
    except (OSError, SyntaxError, ImportError):
        return None


def children_of(node: ast.AST) -> Iterator[ast.AST]:
    """Those that run, which annotations do not."""
    for field, value in ast.iter_fields(node):
        if field not in _IGNORED:
            yield from (each for each in (value if isinstance(value, list) else [value]) if isinstance(each, ast.AST))


def _plain(node: Any) -> Any:
    if isinstance(node, list):
        return [_plain(each) for each in node if not _does_nothing(each)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):  # Python 3.12 parses these anew, and may add empty pieces
        return ["f", *(_plain(each) for each in node.values if getattr(each, "value", None) != "")]
    if isinstance(node, ast.AST):
        return type(node).__name__, *(_plain(value) for field, value in ast.iter_fields(node) if field not in _IGNORED)
    return node


def _does_nothing(node: object) -> bool:
    """A docstring, or a string that serves as a comment."""
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
