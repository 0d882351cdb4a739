"""Imports point one way: fairseq_ext, hf_ext -> nn -> optim -> engine -> blocks -> ops -> cuda; tf_ext -> blocks."""

import ast
import collections
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest

from tests.support.fairseq_runs import run_python

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ("lsaccel", "lsaccel_startup")
FAIRSEQ, TRANSFORMERS = {"fairseq", "fairseq_cli"}, {"transformers", "accelerate"}
TOOLKITS = FAIRSEQ | TRANSFORMERS
TORCH, TENSORFLOW = {"torch", *TOOLKITS}, {"tensorflow", "tf_keras", "keras", "neurst"}
CORE = {"errors", "cuda", "ops", "blocks"}
PYTORCH_API = CORE | {"engine", "optim", "nn"}
TOOLKIT_PACKAGES = PYTORCH_API | {"fairseq_ext", "hf_ext", "tf_ext"}

# Layer -> (the layers that it may import, the libraries that it may not).
RULES = {
    "cuda": ({"errors"}, TORCH | TENSORFLOW),
    "ops": ({"errors", "cuda"}, TORCH | TENSORFLOW),
    "blocks": (CORE, TORCH | TENSORFLOW),
    "engine": (CORE, TENSORFLOW | TOOLKITS),
    "optim": (CORE | {"engine"}, TENSORFLOW | TOOLKITS),
    "nn": (PYTORCH_API, TENSORFLOW | TOOLKITS),
    "fairseq_ext": (PYTORCH_API | {"languages", "scoring"}, TENSORFLOW | TRANSFORMERS),
    "hf_ext": (PYTORCH_API, TENSORFLOW | FAIRSEQ),
    "tf_ext": (CORE, TORCH),
    "text": (PYTORCH_API | {"languages", "fairseq_ext"}, TENSORFLOW | TRANSFORMERS),
    "converters": ({"errors", "languages", "text"}, TENSORFLOW),
    "diagnosis": (TOOLKIT_PACKAGES | {"text"}, set()),
    "bench": (TOOLKIT_PACKAGES | {"text"}, set()),
    "cli": (TOOLKIT_PACKAGES | {"languages", "scoring", "text", "converters", "diagnosis", "bench"}, set()),
}


def imports(folder):
    """Every (file, dotted name split up) that the folder's files import, inside functions too."""
    files = sorted(folder.rglob("*.py"))
    assert files
    for path in files:
        file = path.relative_to(ROOT)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((str(file), alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), ".".join(file.parent.parts)
                )
                yield from ((str(file), [*module.split("."), alias.name]) for alias in node.names)


@pytest.mark.parametrize("layer", RULES)
def test_a_layer_imports_only_what_lies_below_it(layer):
    layers, barred = RULES[layer]
    allowed = {layer, "__version__", *layers}
    wrong = [
        (file, ".".join(name))
        for file, name in imports(ROOT / "lsaccel" / layer)
        if name[0] in barred or (name[0] == "lsaccel" and not allowed.issuperset(name[1:2]))
    ]
    assert wrong == []


def test_every_package_has_its_place():
    assert {path.parent.name for path in (ROOT / "lsaccel").glob("*/__init__.py")} == set(RULES)


def test_only_the_cuda_package_imports_cupy():
    users = {file for file, name in imports(ROOT / "lsaccel") if name[0].startswith("cupy")}
    assert [file for file in users if not file.startswith("lsaccel/cuda/")] == []


def test_the_lower_layers_load_without_any_framework():
    code = """
import importlib, pkgutil, sys
for layer in ("cuda", "ops", "blocks"):
    package = importlib.import_module(f"lsaccel.{layer}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
print(*sys.modules)
"""
    loaded = set(run_python(code, fresh=True).stdout.split())
    assert "lsaccel.ops.contract" in loaded
    assert not loaded & (TORCH | TENSORFLOW)


def test_one_module_holds_the_private_names_of_torch():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|\._(forward|backward)_(pre_)?hooks\b")
    sources = {path: path.read_text(encoding="utf-8") for path in (ROOT / "lsaccel").rglob("*.py")}
    users = {str(path.relative_to(ROOT)) for path, text in sources.items() if private.search(text)}
    # The benchmark's baselines use what PyTorch's own users would.
    assert {file for file in users if not file.startswith("lsaccel/bench/")} == {"lsaccel/engine/torch_private.py"}


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count too. A package's `__init__` counts only when asked for a name of its own."""
    files = [path.relative_to(ROOT) for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    modules = {".".join(file.with_suffix("").parts).removesuffix(".__init__"): str(file) for file in files}
    needs = collections.defaultdict(set)
    for file, name in (each for package in PACKAGES for each in imports(ROOT / package)):
        needed = modules.get(".".join(name)) or modules.get(".".join(name[:-1]))
        needs[file] |= {needed} - {None, file}
    assert len(needs) > 100
    graphlib.TopologicalSorter(needs).prepare()
