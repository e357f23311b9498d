"""The examples, and the code in the README and the docs, run as a user would run them."""

import re

import pytest
from support import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", re.DOTALL)


def run_example(name, *args, **options):
    path = ROOT / "examples" / name
    code = f"import runpy; runpy.run_path({str(path)!r}, run_name='__main__')"
    return run_python(code, *args, **options)


def test_contact_list():
    lines = run_example("contact_list.py")
    assert re.findall(r"(\w+) (is online|timed out|signed off)", "\n".join(lines))[3:] == [
        ("bea", "timed out"),
        ("bea", "is online"),
        ("cyd", "signed off"),
    ]
    assert lines[-1] == "Still online: alf, bea"
    assert "\033" not in "".join(lines)


@pytest.mark.parametrize(
    ("code", "output"),
    [
        pytest.param(*block, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, block in enumerate(BLOCK.findall(page.read_text(encoding="utf-8")), 1)
    ],
)
def test_documented_code(code, output, tmp_path):
    """A block prints what the `text` block after it says, or nothing if there is none."""
    if "def test_" in code:
        (tmp_path / "test_it.py").write_text(code)
        code = "import pytest; raise SystemExit(pytest.main(['-p', 'no:terminal', 'test_it.py']))"
    assert run_python(code, cwd=tmp_path) == output.splitlines()
