"""Every example in a docstring or in the docs runs, and the docs name what exists."""

import doctest
import inspect
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import ROOT
from test_public_interface import signature

import xops
from xops import interop

SAMPLER = "xops.transformers.Sampler(*, pad_token_id=None, **options)"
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


def anchors(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"```.*?```|\]\(.*?\)", "", page.read_text(), flags=re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_linked_headings_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text()):
        assert anchor in anchors(page.parent / target if target else page), target


def public_calls(module, prefix):
    for name in module.__all__:
        thing, path = getattr(module, name), f"{prefix}.{name}"
        if not inspect.ismodule(thing):
            yield path + signature(thing)
            if inspect.isclass(thing) and "__call__" in vars(thing):
                yield f"{path}.__call__{signature(thing.__call__)}"
        elif thing is not xops.reference:
            yield from public_calls(thing, path)


def test_the_reference_page_has_every_public_signature_and_no_other():
    listed = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/reference.md").read_text(), re.M)
    assert sorted(listed) == sorted([*public_calls(xops, "xops"), SAMPLER])


def test_the_files_in_the_build_notes_exist():
    named = re.findall(
        r"`((?:xops|interop|tests|\.ci)/[\w/.]*)`", (ROOT / "BUILD_NOTES.md").read_text()
    )
    assert len(named) > 9
    assert [path for path in named if not (ROOT / path).exists()] == []
