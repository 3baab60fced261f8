"""The snippets and commands of the manual run as printed, and its links hold.

tests/native and tests/bindings run those for C, Rust and Go, and test_package.py the docstrings'.
"""

import multiprocessing
import os
import re
import runpy
import shlex
import socket
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import builds
from tests.support.builds import ROOT
from tests.support.programs import LOOPBACK, snippets

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
WITH_OWN_TESTS = "c.md", "rust.md", "go.md", "distributed.md"
# These install, take minutes or start the tests again, so only what they name is checked.
NOT_RUN = re.compile(r"pip |pytest|mkdocs |scripts/|python (benchmarks/|examples/finetune)")
NEEDS_A_RELEASE = "install.md"  # scripts/build_wheels.sh links a program against each tarball


def commands(page):
    lines = "".join(snippets(page, "sh")).replace("\\\n", "").splitlines()
    return [part.strip() for line in lines for part in line.partition(" #")[0].split("&&")]


def pages_with(find):
    found = [page for page in PAGES if find(page)]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.name)


def run_script(script):
    os.chdir(script.parent)
    runpy.run_path(str(script), run_name="__main__")


@pages_with(lambda page: snippets(page, "python") and page.name not in WITH_OWN_TESTS)
def test_python_snippets_run(page, tmp_path):
    """Each page gets a process of its own, forked from one that has imported torch."""
    script = tmp_path / "snippets.py"
    script.write_text("\n".join(snippets(page, "python")))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "torch._dynamo"])
    process = context.Process(target=run_script, args=(script,))
    process.start()
    process.join()
    assert process.exitcode == 0


@pages_with(lambda page: commands(page) and page.name not in WITH_OWN_TESTS)
def test_commands_run_or_name_what_exists(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for command in commands(page):
        if page.name != NEEDS_A_RELEASE and not NOT_RUN.match(command):
            builds.run("sh", "-ec", command, cwd=tmp_path)
        for word in shlex.split(command):
            if re.match(r"(benchmarks|examples|scripts|tests)\b", word):
                assert (ROOT / word).exists()
            elif extras := re.search(r"\[(.*)\]", word):
                assert set(extras[1].split(",")) <= project["optional-dependencies"].keys()


def test_the_distributed_script_skips_together_and_resumes_on_two_nodes(tmp_path):
    page = DOCS / "distributed.md"
    (tmp_path / "train.py").write_text(*snippets(page, "python"))
    on_one_machine, on_each_machine = commands(page)

    def launch(command, nodes):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        environment = LOOPBACK | {"FIRST": "127.0.0.1", "PET_MASTER_PORT": port}

        def on_node(node):
            return builds.run("sh", "-ec", command, cwd=tmp_path, NODE=str(node), **environment)

        with ThreadPoolExecutor(nodes) as pool:
            output = "".join(pool.map(on_node, range(nodes)))
        return sorted(re.findall(r"rank (\d) skipped (\d), StepStats\(step=(\d+)", output))

    # `get_state_dict` takes a step of its own to make the state, and that counts.
    assert launch(on_one_machine, nodes=1) == [("0", "1", "10"), ("1", "1", "10")]
    assert launch(on_each_machine, nodes=2) == [("0", "1", "19"), ("1", "1", "19")]


def test_every_snippet_is_in_a_language_that_is_tested():
    fences = {(p.name, name) for p in PAGES for name in re.findall(r"```(\w+)", p.read_text())}
    assert {fence for fence in fences if fence[1] not in ("python", "sh", "text")} == {
        ("architecture.md", "cpp"),
        ("c.md", "c"),
        ("distributed.md", "json"),  # in tests/torch/deepspeed_ranks.py
        ("go.md", "go"),
        ("losses.md", "c"),
        ("rust.md", "rust"),
    }


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    """As a clone shows them. `mkdocs build` checks them in the site, which has the reference."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or target.name == "api.md" or anchor in anchors(target)


def test_the_worked_example_is_the_rule_as_it_is():
    [example] = snippets(DOCS / "architecture.md", "cpp")
    assert example in (ROOT / "kernels" / "rules" / "lion.hpp").read_text()
