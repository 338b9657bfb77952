"""The Python blocks of each page run in order, on whichever device is here, and what the pages show is so."""

import re
import textwrap
from pathlib import Path

import pytest

from cupf.engines.codegen import model_source
from cupf.ir.program import Signature
from cupf.layout import Layout
from cupf.tracer import trace_filter

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text("utf-8"))
]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_runs(page, user_session):
    text = page.read_text("utf-8")
    for block in BLOCK.finditer(text):
        lines_above = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback shows the page's own lines
        exec(compile(lines_above + block[1], page, "exec"), user_session)


def test_the_architectures_example_is_what_the_tracer_and_the_code_generator_give(user_session):
    text = (ROOT / "docs/architecture.md").read_text("utf-8")
    exec(BLOCK.search(text)[1], user_session)
    program = trace_filter(user_session["model"], Signature(Layout(((),))))
    nodes = [
        (str(k), node.op, ", ".join(map(str, node.args)), ("filter", "step", "particle")[node.level])
        for k, node in enumerate(program.graphs["transition"].nodes)
    ]
    assert re.findall(r"^\| (\d+) \| `(\w+)` \| ?([\d, ]*?) \| (\w+)", text, re.MULTILINE) == nodes
    prepare, apply = re.findall(r"^```cpp\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    code = model_source(program, "float32").code
    assert all("{\n" + textwrap.indent(body, "    ") + "  }" in code for body in (prepare, apply))


def test_the_files_that_the_docs_name_exist():
    pages = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    named = set(re.findall(r"`((?:\w+/)+\w+\.(?:py|cuh?))`", pages))
    assert len(named) > 10
    assert [
        name for name in named if not any((ROOT / top / name).exists() for top in ("", "cupf", "cuda/filter"))
    ] == []
