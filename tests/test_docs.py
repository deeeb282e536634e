"""Every example in a docstring or in the docs runs."""

import doctest
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import ROOT

import xops
from xops import interop

PAGES = [ROOT / "README.md", ROOT / "BUILD_NOTES.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.needs("onnx")
def test_docstrings():
    assert xops.nn
    names = {"np": np, "jax": jax, "jnp": jnp, "xops": xops, "interop": interop}
    modules = {
        m for name, m in list(sys.modules.items()) if name.split(".")[0] in ("xops", "interop")
    }
    results = [doctest.testmod(module, globs=dict(names)) for module in modules]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 25


@pytest.mark.needs("torch")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_python_blocks(page):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.S):
        exec(compile(block, page.name, "exec"), names)
    assert {"xops", "interop"} & set(names)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_and_scripts_exist(page):
    text = page.read_text()
    assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!http)([^)#]+)", text))
    assert all((ROOT / path).exists() for path in re.findall(r"scripts/[\w/]+\.py", text))
