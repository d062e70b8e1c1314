"""The layering, the docs' code, the examples and the demo."""

import ast
import doctest
import importlib
import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from helpers import code_blocks, run_python

import jax_bptt as jb

ROOT = Path(__file__).parents[1]
SOURCES = sorted(p for p in (ROOT / "jax_bptt").rglob("*.py") if not p.name.startswith("__"))
LAYERS = [
    {"classic"},
    {"engine"},
    {"layers", "losses", "metrics"},
    {"cells", "network"},
    {"methods"},
    {"files"},
    {"training"},
    {"analysis", "interop", "testing"},
    {"identification"},
    {"cli"},
]


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_go_one_way_and_use_only_public_jax():
    level = {part: i for i, layer in enumerate(LAYERS) for part in layer}
    for path in SOURCES:
        own, names = module_name(path).split(".")[1], list(imports(path))
        used = {name.split(".")[1] for name in names if name.startswith("jax_bptt.")} - {own}
        assert all(level[part] < level[own] for part in used), path
        assert not (own == "engine" and used), path
        assert not any("._src" in name for name in names), path


def test_importing_starts_nothing_and_needs_no_extras():
    script = """if True:
        import sys, jax
        before = dict(jax.config.values)
        import jax_bptt.cli.main
        assert all(jax.config.values[name] == value for name, value in before.items())
        jax.config.update("jax_num_cpu_devices", 3)
        extras = {"torch", "onnx", "flax", "pandas", "matplotlib", "llvmlite"} & set(sys.modules)
        print(len(jax.devices("cpu")), *extras)
    """
    assert run_python("-c", script).strip() == "3"


@pytest.mark.slow
@pytest.mark.parametrize("name", [module_name(p) for p in SOURCES if ">>>" in p.read_text("utf-8")])
def test_docstring_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"jb": jb, "jax": jax, "jnp": jax.numpy, "np": np, "optax": optax}
    failed, tried = doctest.testmod(importlib.import_module(name), extraglobs=names)
    assert tried and not failed


PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if code_blocks(page)
]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_each_page_runs(page, tmp_path):
    script = "\n".join(code_blocks(page))
    for peer in re.findall(
        r"^(?:import|from) (torch|flax|equinox|grain|onnxruntime)", script, re.MULTILINE
    ):
        pytest.importorskip(peer)
    run_python("-c", script, cwd=tmp_path)


EXAMPLES = {
    "adding_problem": [],
    "air_quality": ["air_quality.csv"],
    "characters": [],
    "closed_curve": [],
    "decision": [],
    "drifting_plant": [],
    "flip_flop": [],
    "japanese_vowels": ["japanese_vowels_train.ts", "japanese_vowels_test.ts"],
    "jsb_chorales": ["jsb_chorales.json"],
    "benchmarks/fit": [],
    "benchmarks/forty_machines": [],
    "benchmarks/gradient": [],
    "benchmarks/identification": ["tanks", "cascaded_tanks.csv"],
    "benchmarks/interfaces": [],
    "benchmarks/jobs": [],
    "benchmarks/options": [],
    "benchmarks/parallel": [],
    "benchmarks/scan": [],
    "benchmarks/training": ["jsb_chorales.json"],
}


def test_every_example_is_listed():
    scripts = [p for p in ROOT.glob("examples/**/*.py") if "__main__" in p.read_text("utf-8")]
    assert {p.relative_to(ROOT / "examples").with_suffix("").as_posix() for p in scripts} == set(
        EXAMPLES
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_runs_briefly(name, request, tmp_path):
    if name.startswith("benchmarks"):
        for peer in ("flax", "equinox", "grain", "torch"):
            pytest.importorskip(peer)
    given = [request.getfixturevalue("data") / x if "." in x else x for x in EXAMPLES[name]]
    said = run_python(ROOT / "examples" / f"{name}.py", *given, "--brief", cwd=tmp_path)
    assert said if name.startswith("benchmarks") else list(tmp_path.glob("*.png"))


@pytest.mark.slow
def test_the_demo_beats_its_baselines(tmp_path):
    said = run_python("-m", "jax_bptt", "demo", default_flags=True, cwd=tmp_path)
    network, linear = map(float, re.findall(r"^  (?:GRU|linear in).* (\S+)$", said, re.MULTILINE))
    assert "check passed" in said and network < linear / 2
    assert float(re.search(r"fresh recording: .* fit (\S+)%", said)[1]) > 95
