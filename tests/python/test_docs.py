"""Every Python block of the Python pages runs as it is written."""

import re

import pytest

from trees import SOURCE

NEEDS = {"python.md": "numpy", "pytorch.md": "torch", "tensorflow.md": "tensorflow"}


def blocks():
    for page in NEEDS:
        text = (SOURCE / "docs" / page).read_text()
        found = list(re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
        assert found, page
        for block in found:
            above = text.count("\n", 0, block.start(1))
            yield pytest.param(page, "\n" * above + block[1], id=f"{page}:{above + 1}")


@pytest.mark.parametrize("page, code", list(blocks()))
def test_a_block_runs(page, code):
    pytest.importorskip(NEEDS[page])
    exec(compile(code, SOURCE / "docs" / page, "exec"), {"__name__": "__main__"})
