"""The package's shape: layers, start-up, bin/ and the wheel."""

import ast
import os
import runpy
import shutil
import subprocess
import sys
import zipfile
from functools import cache
from graphlib import TopologicalSorter

from sslkd.cli.main import sslkd
from tests.support import ROOT, get_venv_environment

# A package imports only from the rows below its own.
LAYERS = [
    "__main__",
    "cli nnet",
    "recipes",
    "workflow report",
    "methods training",
    "inference",
    "models corpora scoring",
    "decode",
    "lm hmm transform",
    "features",
    "data runtime",
    "io",
    "config",
    "errors",
    "__init__",
]
LAYER_INDICES = {name: index for index, names in enumerate(LAYERS) for name in names.split()}
# These packages may import only some of the rows below. Recipes may also import any package's options.py.
BASE_PACKAGES = {"io", "config", "errors", "__init__"}
ALLOWED_IMPORTS = {
    "recipes": {"workflow", "data"},
    "workflow": set(),
    "report": set(LAYER_INDICES) - {"training", "inference"},
    "models": {"features", "data", "runtime"},
    "lm": {"features", "data"},
    "hmm": {"features", "data"},
    "transform": {"features", "data"},
}
COMMANDS = {name for name, command in sslkd.commands.items() if not command.hidden}


@cache
def build_import_graph():
    """Map each module of the package to the modules that it imports anywhere in its code."""
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "sslkd").rglob("*.py")}
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                submodules = [f"{node.module}.{alias.name}" for alias in node.names]
                graph[module] |= {name if name in paths else node.module for name in submodules}
    return graph


def is_allowed_import(importer, imported):
    source, target = (f"{module}.__init__".split(".")[1] for module in (importer, imported))
    if source == target or (source == "recipes" and imported.endswith((".options", "_options"))):
        return True
    is_lower = LAYER_INDICES[target] > LAYER_INDICES[source]
    return is_lower and target in BASE_PACKAGES | ALLOWED_IMPORTS.get(source, {target})


def test_packages_import_only_allowed_layers():
    edges = [(module, name) for module, names in build_import_graph().items() for name in names]
    assert [edge for edge in edges if edge[1].split(".")[0] == "sslkd" and not is_allowed_import(*edge)] == []


def test_modules_have_no_import_cycle():
    graph = build_import_graph()
    assert len(list(TopologicalSorter(graph).static_order())) >= len(graph)  # raises CycleError


def test_only_one_module_imports_kaldiio():
    graph = build_import_graph()
    assert [module for module in graph if any(name.startswith("kaldiio") for name in graph[module])] == [
        "sslkd.io.records"
    ]


def test_help_imports_no_heavy_library():
    code = (
        "import sys; from sslkd.cli.main import execute_command, sslkd\n"
        "assert not any(execute_command([*name, '--help']) for name in [[], *zip(sslkd.commands)])\n"
        "assert not {'torch', 'numpy', 'scipy', 'numba'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_every_command_is_in_bin(tmp_path):
    assert {path.name for path in (ROOT / "bin").glob("sslkd-*")} == {f"sslkd-{name}" for name in COMMANDS}
    (tmp_path / "a b").write_text("u x y\n")
    env = get_venv_environment()
    process = subprocess.run(
        [ROOT / "bin/sslkd-compute-wer", "a b", "a b"], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert process.stdout.startswith("%WER 0.00 [ 0 / 2,")


def test_command_reference_is_current():
    generated = "\n".join(runpy.run_path(str(ROOT / "docs/make_commands.py"))["generate_reference"]())
    assert generated.split() == (ROOT / "docs/commands.md").read_text().split(), "run: make docs"


def test_demo_runs_from_wheel(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "sslkd", source / "sslkd")
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    zipfile.ZipFile(next(source.glob("dist/*.whl"))).extractall(tmp_path / "site")
    small_model_flags = ["--set=train.hidden=32", "--set=train.layers=1"]
    small_model_flags += ["--set=baseline.effort=6", "--set=teacher.effort=6", "--set=student.batch_size=32"]
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    process = subprocess.run(
        [sys.executable, "-m", "sslkd", "demo", "exp", *small_model_flags],
        cwd=tmp_path,
        env=env,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert "the student beat its baseline" in process.stdout and "synthetic" in process.stdout
