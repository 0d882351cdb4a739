"""Changes a toolkit's functions one at a time, as an edit of its file or as a patch, and counts the calls of each."""

import ast
import collections
import contextlib
import functools
import gc
import inspect
import itertools
import sys
import types
from pathlib import Path

from lsaccel.engine.checks import provenance

calls = []
_numbers = itertools.count()


def observe(scenario, package, within=None):
    """How often the scenario calls each of the package's functions. Only those that run `within` others are listed."""
    counts, listed, depth = collections.Counter(), set(), 0
    folder = f"{Path(sys.modules[package].__file__).parent}/"

    def profile(frame, event, _):
        nonlocal depth
        code = frame.f_code
        if event in ("call", "return") and code.co_filename.startswith(folder):
            depth += (within is not None and code.co_name in within) * (1 if event == "call" else -1)
            if event == "call" and not code.co_flags & (inspect.CO_GENERATOR | inspect.CO_NESTED):
                counts[code] += 1
                if (depth or within is None) and code.co_name[0] != "<":
                    listed.add(code)

    sys.setprofile(profile)
    try:
        scenario()
    finally:
        sys.setprofile(None)
    return {code: counts[code] for code in listed}


def functions_of(codes):
    gc.unfreeze()
    functions = (each for each in gc.get_objects() if type(each) is types.FunctionType)
    return {function.__code__: function for function in functions if function.__code__ in codes}


@contextlib.contextmanager
def edited(function, folder, statement="__import__('tests.support.mutation').support.mutation.calls.append(1)"):
    """As if the file had had one more statement in the function when it was imported."""
    code = function.__code__
    lines = Path(code.co_filename).read_text().splitlines(keepends=True)
    block = inspect.getblock(lines[code.co_firstlineno - 1 :])
    indent = len(block[0]) - len(block[0].lstrip())
    owner = function.__qualname__.split(".")[:-1]
    opening = f"class {owner[-1]}:\n" if owner else "if True:\n" if indent else "\n"
    first = ast.parse(opening + "".join(block)).body[0]
    first = (first.body[0] if indent else first).body[0]
    line = min(each.lineno for each in (first, *getattr(first, "decorator_list", ())))
    block.insert(line - 2, f"{' ' * first.col_offset}{statement}\n")
    path = Path(folder, f"edited_{next(_numbers)}.py")
    lines[code.co_firstlineno - 1 : code.co_firstlineno + len(block) - 2] = block
    path.write_text("".join(lines))
    padding = "\n" * (code.co_firstlineno - 2)
    new = compile(padding + opening + "".join(block), str(path), "exec")
    while new.co_name != code.co_name:
        inner = [each for each in new.co_consts if isinstance(each, types.CodeType) and each.co_name[0] != "<"]
        new = next((each for each in inner if each.co_name == code.co_name), inner[-1])
    with _noticed():
        function.__code__ = new
        try:
            yield
        finally:
            function.__code__ = code


@contextlib.contextmanager
def patched(function):
    """Rebinds the function's name in its class, or in every module of its package that has it."""
    module = sys.modules[function.__globals__["__name__"]]
    *path, name = function.__qualname__.split(".")
    owners = [functools.reduce(getattr, path, module)]
    original = vars(owners[0])[name]
    if not path:
        siblings = (each for key, each in sys.modules.items() if key.startswith(module.__name__.split(".")[0]))
        owners = [each for each in siblings if vars(each).get(name) is original]
    inner = original.fget if isinstance(original, property) else getattr(original, "__func__", original)

    @functools.wraps(inner)
    def patch(*args, **kwargs):
        calls.append(1)
        return inner(*args, **kwargs)

    if isinstance(original, property):
        patch = original.getter(patch)
    elif isinstance(original, (staticmethod, classmethod)):
        patch = type(original)(patch)
    for owner in owners:
        setattr(owner, name, patch)
    try:
        yield
    finally:
        for owner in owners:
            setattr(owner, name, original)


@contextlib.contextmanager
def _noticed():
    """A file is edited before the process starts, so no earlier check would be remembered."""
    earlier = dict(provenance._walks)
    provenance._walks.clear()
    try:
        yield
    finally:
        provenance._walks.clear()
        provenance._walks.update(earlier)


def skipped_changes(stock, stock_calls, scenario, package, folder, done=()):
    """The changes that run less often in the fused scenario than in stock's, with both counts, and all that were tried.

    A helper that the unchanged fused scenario calls too is left out, since a change to it acts by itself.
    """
    fused_calls = observe(scenario, package)
    tried = [
        code
        for code, count in stock_calls.items()
        if code not in done and fused_calls.get(code, 0) < (count if code.co_name == "forward" else 1)
    ]
    functions, skipped = functions_of(set(tried)), {}
    for code in sorted(tried, key=lambda code: (code.co_filename, code.co_firstlineno)):
        function = functions[code]
        for kind, change in (("edit", edited(function, folder)), ("patch", patched(function))):
            calls.clear()
            with change:
                scenario()
                found, wanted = len(calls), stock_calls[code]
                if found < wanted and stock is not None:  # a patch misses a function that is held by value
                    stock()
                    wanted = len(calls) - found
            if found < wanted:
                skipped[f"{kind} of {function.__qualname__}"] = found, wanted
    return skipped, tried
