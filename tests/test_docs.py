"""Runs every `python` and `sh` example in the manual. The README's two install commands are run by .ci/run.

A comment on the line before an example may say `needs MODULE`, `needs downloads`, or `serves` for a server that the
page's next example uses.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from conftest import DEMO, ROOT

PAGES = [ROOT / "README.md", ROOT / "models" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- (.*) -->\n)?```(python|sh)\n((?s:.*?))```")
# Ray would otherwise report usage, and listen beyond loopback.
LOCAL_RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def examples():
    for page in PAGES:
        server = None
        for number, (mark, language, code) in enumerate(BLOCK.findall(page.read_text("utf-8"))):
            if mark == "serves":
                server = code
                continue
            yield pytest.param(mark.removeprefix("needs "), language, code, server, id=f"{page.stem}-{number}")
            server = None


def run(folder, language, code):
    if language == "python":
        (folder / "example.py").write_text(code, "utf-8")
        command = [sys.executable, "example.py"]
    elif os.name == "nt":
        pytest.skip("needs a POSIX shell")
    else:
        command = ["sh", "-ec", f'ternary() {{ {shlex.quote(sys.executable)} -m ternary "$@"; }}\n{code}']
    environment = os.environ | LOCAL_RAY | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, encoding="utf-8", timeout=600)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("needs", "language", "code", "server"), list(examples()))
def test_example(request, tmp_path, needs, language, code, server):
    if needs:
        request.getfixturevalue(needs) if needs == "downloads" else pytest.importorskip(needs)
    (tmp_path / "models").mkdir()
    shutil.copy(DEMO, tmp_path / "models")
    shutil.copy(ROOT / "README.md", tmp_path)
    if server is None:
        return run(tmp_path, language, code)
    from test_server import serving

    with serving(*shlex.split(server.replace("8080", "0"))[2:]) as running:
        run(tmp_path, language, code.replace("8080", str(running.port)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
