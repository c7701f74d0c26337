"""Every Python block of the Python pages runs as it is written."""

import re
import subprocess
import sys

import pytest

from trees import SOURCE
from waiting import PATIENCE

NEEDS = {
    "python.md": "numpy",
    "pipelines.md": "numpy",
    "sharding.md": "numpy",
    "pytorch.md": "torch",
    "tensorflow.md": "tensorflow",
}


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


@pytest.mark.parametrize(
    "before, death, error",
    [
        ("        for key in range(100):", "        raise RuntimeError", "WriterDied"),
        ("        batches.finish()", "        import os; os.kill(os.getpid(), 9)", "WriterDied"),
        ("    with libstage.open(endpoint)", "    import os; os._exit(1)", "Timeout"),
    ],
)
def test_the_readme_example_ends_when_its_producer_dies(tmp_path, before, death, error):
    code = re.search(r"```python\n(.*?)```", (SOURCE / "README.md").read_text(), re.DOTALL)[1]
    assert code.count(before) == 1
    code = code.replace(before, f"{death}\n{before}")
    if error == "Timeout":
        code = code.replace("timeout=10", "timeout=0.1")
    script = tmp_path / "example.py"
    script.write_text(code)
    done = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, timeout=PATIENCE
    )
    # The producer's traceback may come before the reader's, after it, or in its middle.
    assert done.returncode == 1 and error in done.stderr
