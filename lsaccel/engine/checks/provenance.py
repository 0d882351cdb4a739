"""Fused code may stand in for a toolkit's function only while that function is the release's.

That is so if its name is still bound to it and its source is unchanged, and if the same holds for every name that
it uses: functions of its package, methods of its own object, constants, and what it takes from PyTorch. Which names
those are is read from its source, so branches that only some runs take are covered too.

Each check returns a sentence that names the first change, or None. `kept` are names that the fused code still uses
itself. A change to one of those acts anyway, so the check stops there.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import sys
from collections.abc import Collection, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from lsaccel.engine.checks.releases import Verdict, verdict_on
from lsaccel.engine.checks.sources import FUNCTIONS, Binding, Source, children_of, source_of

_OWN = frozenset({"lsaccel", "lsaccel_startup"})
# Toolkits wrap their functions with these packages' decorators, and inherit from their classes. They are not read.
_TRUSTED = frozenset({*_OWN, *sys.stdlib_module_names, "torch", "huggingface_hub", "typing_extensions"})
_PLAIN_CALLABLES = (FunctionType, MethodType, functools.partial)
_ABSENT: Any = object()

unknown_code: set[str] = set()  # functions of no known release that were let through, for a rehearsal to vouch for


class Watch:
    """The names that some checks have read. It notices a new value of one in microseconds."""

    def __init__(self) -> None:
        self._seen: set[tuple[int, str]] = set()
        self._owners: list[Any] = []
        self._names: list[str] = []
        self._values: list[Any] = []

    def add(self, owner: Any, name: str, value: Any = _ABSENT) -> None:
        if (id(owner), name) not in self._seen:
            self._seen.add((id(owner), name))
            self._owners.append(owner)
            self._names.append(name)
            self._values.append(getattr(owner, name, None) if value is _ABSENT else value)

    def include(self, other: Watch) -> None:
        if (id(other), "") not in self._seen:
            self._seen.add((id(other), ""))
            self.add(other, "_seen")  # keeps it alive, so that its id is not used again
            for entry in zip(other._owners, other._names, other._values, strict=True):
                self.add(*entry)

    def is_current(self) -> bool:
        return list(map(getattr, self._owners, self._names, itertools.repeat(None))) == self._values

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Takes on the names that any check reads meanwhile."""
        _collectors.append(self)
        try:
            yield
        finally:
            _collectors.remove(self)


_collectors: list[Watch] = []
_walks: dict[tuple[Any, ...], _Walk] = {}


def change_in(
    package: str,
    instance: Any,
    stock: type,
    names: Collection[Any],
    kept: Collection[str] = (),
    rehearsed: bool = False,
) -> str | None:
    """In methods of `package`'s class `stock`, as they would run on `instance`. Each is given by name or by value.

    `rehearsed` lets code of no known release pass, since a rehearsal compares its results.
    """
    walk, attributes = _walk(package, instance.__class__, stock, names, kept), vars(instance)
    reason = walk.result(rehearsed)
    for name in walk.attributes.intersection(attributes):
        value = attributes[name]
        if name in walk.methods and not _is_own(value):
            reason = reason or f"{name} was patched on a {instance.__class__.__name__}"
        elif isinstance(value, _PLAIN_CALLABLES) and name not in walk.methods:
            reason = reason or change_in_function(package, value, rehearsed)
    return reason


def change_in_members(package: str, owner: Any, names: Collection[str], kept: Collection[str] = ()) -> str | None:
    """In the functions `names` of a module or a class."""
    return _walk(package, owner, owner, names, kept).result(False)


def change_in_class(package: str, kind: type, kept: Collection[str] = ()) -> str | None:
    """In any method that `package` gives the class, but for its constructor."""
    return change_in_members(package, kind, _methods_of(package, kind), (*kept, "__init__"))


def change_in_function(package: str, function: Any, rehearsed: bool = False) -> str | None:
    """In a function that is held by value, and should be one of `package`'s or of PyTorch's."""
    # A bound method or a partial would keep its module alive.
    first = next((link for link in _links(function) if isinstance(link, FunctionType)), type(function))
    return _walk(package, None, None, [first], ()).result(rehearsed)


def _walk(package: str, kind: Any, root: Any, names: Collection[Any], kept: Collection[str]) -> _Walk:
    key = package, kind, root, tuple(names), tuple(kept)
    if (walk := _walks.get(key)) is None or not walk.watch.is_current():
        walk = _walks[key] = _Walk(package, kind, root, names, kept)
    for collector in _collectors:
        collector.include(walk.watch)
    return walk


class _ChangeError(Exception):
    pass


class _Walk:
    """Follows names from the members `names` of `root`, on an instance of `kind`, until it meets a change."""

    def __init__(self, package: str, kind: Any, root: Any, names: Collection[Any], kept: Collection[str]) -> None:
        self.watch = Watch()
        self.attributes: set[str] = set()  # that are read from the instance
        self.methods: set[str] = set()  # those of them that its class defines
        self._kind, self._stock, self._kept = kind, root, frozenset(kept)
        self._package = package
        self._visited: set[tuple[object, ...]] = set()
        self._change: str | None = None
        self._unknown: str | None = None
        try:
            for name in (name for name in names if name not in self._kept):
                if not isinstance(name, str):
                    self._follow(name, name.__qualname__, root)
                elif isinstance(root, ModuleType):
                    self._global(root, name)
                else:
                    self._member(root, name, on_self=True)
        except _ChangeError as change:
            self._change = str(change)

    def result(self, rehearsed: bool) -> str | None:
        if self._change is not None or self._unknown is None:
            return self._change
        if rehearsed:
            unknown_code.add(self._unknown)
        return None if rehearsed else f"{self._unknown} is of no release that lsaccel knows"

    def _first_visit(self, *key: object) -> bool:
        is_first = key not in self._visited
        self._visited.add(key)
        return is_first

    # Names

    def _global(self, module: ModuleType, name: str) -> Any:
        """Checks a name of a module, and returns its value."""
        value, label = getattr(module, name, _ABSENT), f"{module.__name__}.{name}"
        if self._first_visit(module.__name__, name):
            if callable(value) or isinstance(value, (ModuleType, bool, int, float, str)):
                self.watch.add(module, name)
            if value is _ABSENT:
                return value
            if _package(module) == self._package:
                self._bound(module.__name__, name, value, label)
            elif _package(module) == "torch" and callable(value):
                self._follow(value, label)
        return value

    def _member(self, kind: type, name: str, on_self: bool, after: type | None = None) -> None:
        self.watch.add(kind, name)
        owner, value = self._look_up(kind, name, after)
        if owner is None or not _is_code(value) or not self._first_visit(owner, name, on_self):
            return
        if _package(owner) == self._package and self._package not in _TRUSTED:
            label, method_of = f"{owner.__name__}.{name}", owner if on_self else None
            self._bound(owner.__module__, f"{owner.__qualname__}.{name}", value, label, method_of)
        elif _package(owner) in _TRUSTED:
            self._follow(value, f"{owner.__name__}.{name}")
        else:
            raise _ChangeError(f"{owner.__name__} overrides {name}")

    def _own_attribute(self, name: str) -> None:
        self.attributes.add(name)
        (owner, value), (stock_owner, _) = self._look_up(self._kind, name), self._look_up(self._stock, name)
        if owner is not None and _is_code(value):
            if owner is not stock_owner and stock_owner is not None:
                raise _ChangeError(f"{owner.__name__} overrides {name}")
            self.methods.add(name)
            self._member(self._kind, name, on_self=True)

    def _look_up(self, kind: type, name: str, after: type | None = None) -> tuple[type | None, Any]:
        """The class that defines a member, and its value. lsaccel's own methods stand in for those below them."""
        for owner in kind.__mro__[kind.__mro__.index(after) + 1 if after in kind.__mro__ else 0 :]:
            if name in vars(owner):
                self.watch.add(owner, name)
                if _package(owner) not in _OWN or not _is_own(vars(owner)[name]):
                    return owner, vars(owner)[name]
        return None, None

    def _bound(self, module: str, name: str, value: Any, label: str, method_of: type | None = None) -> None:
        """Requires that `value` is what the module's source binds to `name`, and that this source is a release's."""
        source = source_of(getattr(sys.modules.get(module), "__file__", None) or "", module)
        bindings = [] if source is None else source.bindings.get(name, [])
        for binding in bindings:
            assert source is not None
            self._released(binding, source, module, label)
        links = list(_links(value)) or [None]
        replaced = _package(links[-1]) in _OWN  # by one of lsaccel's repairs
        if bindings and not replaced and not any(_could_bind(binding, value, links[-1]) for binding in bindings):
            raise _ChangeError(f"{label} was patched")
        origins = {each.node.partition(".")[0] for each in bindings if isinstance(each.node, str)}
        if not origins - _TRUSTED - {self._package}:  # other libraries may bind anything to their names
            self._follow(value, label, method_of)

    # Code

    def _follow(self, value: Any, label: str, method_of: type | None = None) -> None:
        for link in _links(value):
            if not isinstance(link, (FunctionType, type)) or _package(link) in _TRUSTED:
                continue
            if _package(link) != self._package:
                raise _ChangeError(f"{label} was patched")
            if isinstance(link, FunctionType) and self._first_visit(link.__code__, method_of):
                self._function(link, label, method_of)

    def _function(self, function: FunctionType, label: str, method_of: type | None) -> None:
        module, code = function.__globals__["__name__"], function.__code__
        if (code.co_name, code.co_filename) == ("__init__", "<string>"):
            return  # Python wrote it for a dataclass
        source = source_of(code.co_filename, module)
        binding = None if source is None else source.function_at(code.co_firstlineno)
        if source is None or binding is None:
            if code.co_name == "<lambda>" and source is not None:
                return  # it is part of an assignment, which has been checked
            raise _ChangeError(f"{label} was patched")
        is_method = "." in binding.name and binding.node.name == code.co_name
        self._released(binding, source, module, binding.name if is_method else f"{module}.{binding.name}")
        takes_self = is_method and not any(
            getattr(each, "id", "") == "staticmethod" for each in binding.node.decorator_list
        )
        for first, *rest in _names_used(binding.node, source, takes_self):
            if self._kept.isdisjoint((first, *rest)):
                self._use(function, first, rest, method_of)

    def _use(self, function: FunctionType, first: str, rest: list[str], method_of: type | None) -> None:
        if first in (_SELF, _SUPER):
            rest = [name for name in rest if name != _CALLED]
            if rest and method_of is not None and first == _SELF:
                self._own_attribute(rest[0])
            elif rest and method_of is not None:
                self._member(self._kind, rest[0], on_self=True, after=method_of)
            return
        if first == _IMPORTED:
            value: Any = sys.modules.get(rest.pop(0))
        else:
            value = self._global(sys.modules[function.__globals__["__name__"]], first)
        for name in rest:
            if isinstance(value, ModuleType) and _package(value) in (self._package, "torch"):
                value = self._global(value, name)
            else:
                kind = value if isinstance(value, type) else type(value)
                if _package(kind) == self._package and name != _CALLED:
                    self._member(kind, name, on_self=False)
                elif _package(kind) == self._package:  # any method of an object that is made here may be called
                    for owner in kind.__mro__:
                        for member in _methods_of(self._package, owner):
                            self._member(owner, member, on_self=False)
                return

    def _released(self, binding: Binding, source: Source, module: str, label: str) -> None:
        verdict = verdict_on(binding, source, module)
        if verdict is Verdict.EDITED:
            raise _ChangeError(f"{label} was edited")
        if verdict is Verdict.UNKNOWN:
            self._unknown = self._unknown or label


_SELF, _SUPER, _IMPORTED, _CALLED = "<self>", "<super>", "<imported>", "<called>"


@functools.cache
def _names_used(function: Any, source: Source, takes_self: bool) -> list[tuple[str, ...]]:
    """Each dotted name that starts from a global, from an import inside the function, from `self` or from `super()`."""
    chains, local, imported = [], set(), dict[str, str]()
    waiting = list(reversed(function.body)) + function.args.defaults
    while waiting:
        node, chain = waiting.pop(), []
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") != "super":
            waiting += [*node.keywords, *reversed(node.args)]
            node, chain = node.func, [_CALLED]
        while isinstance(node, ast.Attribute):
            chain.insert(0, node.attr)
            node = node.value
        if isinstance(node, ast.Name):
            chains.append((node.id, *chain)) if isinstance(node.ctx, ast.Load) else local.add(node.id)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "super":
            chains.append((_SUPER, *chain))
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            imported.update(source.imports(node))
        elif isinstance(node, ast.Call):
            waiting.append(node)
        else:
            waiting += reversed(list(children_of(node)))
    local |= {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
    starts = {name: (_IMPORTED, *target.rsplit(".", 1)) for name, target in imported.items()}
    if takes_self and function.args.args:
        starts[function.args.args[0].arg] = (_SELF,)  # type: ignore[assignment]
    found = ((*starts.get(first, (first,)), *rest) for first, *rest in chains if first in starts or first not in local)
    return list(dict.fromkeys(found))


def _could_bind(binding: Binding, value: Any, innermost: Any) -> bool:
    node = binding.node
    if isinstance(node, FUNCTIONS):
        if not isinstance(innermost, FunctionType):  # a decorator may hide the function in an object
            return bool(node.decorator_list) and _package(innermost) == "torch"
        return innermost.__qualname__ == binding.name or bool(node.decorator_list and "<" in innermost.__qualname__)
    if isinstance(node, ast.ClassDef):
        return isinstance(value, type) and value.__name__ == node.name
    if isinstance(node, str):
        origin, _, name = node.rpartition(".")
        if isinstance(value, ModuleType) and value.__name__ == node:
            return True
        if not callable(value) and not isinstance(value, ModuleType):
            return not isinstance(value, (int, float)) or value == getattr(sys.modules.get(origin), name, value)
        is_plain = not any(isinstance(link, functools.partial) for link in _links(value))
        named = is_plain and getattr(innermost, "__name__", None) == name
        return named or (value is getattr(sys.modules.get(origin), name, _ABSENT) and is_plain)
    # A flag or a cache that starts as None or False is for the module itself to change.
    is_number = isinstance(node, ast.Constant) and type(node.value) in (int, float) and node.value != 0
    return not is_number or value == node.value


def _links(value: Any) -> Iterator[Any]:
    """The value and whatever it wraps, from the outside in."""
    while value is not None:
        yield value
        if isinstance(value, (MethodType, staticmethod, classmethod)):
            value = value.__func__
        elif isinstance(value, (functools.partial, functools.cached_property)):
            value = value.func
        elif isinstance(value, property):
            value = value.fget
        else:
            value = None if isinstance(value, (type, ModuleType)) else getattr(value, "__dict__", {}).get("__wrapped__")


def _package(value: Any) -> str:
    """A wrapper may take its function's name and module, but it keeps its own globals."""
    if isinstance(value, FunctionType):
        module = value.__globals__.get("__name__")
    elif isinstance(value, ModuleType):
        module = value.__name__
    else:
        module = (value if isinstance(value, type) else type(value)).__module__
    return str(module).partition(".")[0]


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, (classmethod, property, functools.cached_property))


def _is_own(value: Any) -> bool:
    return next((_package(link) in _OWN for link in _links(value) if isinstance(link, FunctionType)), False)


@functools.cache
def _methods_of(package: str, kind: type) -> tuple[str, ...]:
    owners = [owner for owner in kind.__mro__ if _package(owner) == package]
    sources = [source_of(sys.modules[owner.__module__].__file__ or "", owner.__module__) for owner in owners]
    return tuple(
        binding.node.name
        for owner, source in zip(owners, sources, strict=True)
        for binding in source or ()
        if isinstance(binding.node, FUNCTIONS) and binding.name == f"{owner.__qualname__}.{binding.node.name}"
    )
