"""The Rust crate, against an installed library that is not where the loader looks."""

import re
import subprocess
import sys

import pytest

from tests.support.builds import ROOT, attempt, require, run
from tests.support.programs import snippets

CRATE = ROOT / "bindings" / "rust"
HEADER = ROOT / "capi" / "rift.h"
MANUAL = ROOT / "docs" / "rust.md"
TARGET = ROOT / "build" / "tests-rust"


@pytest.fixture(scope="module")
def environment(request):
    """Has no LD_LIBRARY_PATH: a program has to find the library by itself."""
    require("cargo")
    installed = request.getfixturevalue("installed_library")
    return {**installed.environment, "LD_LIBRARY_PATH": "", "CARGO_NET_OFFLINE": "true"}


@pytest.fixture(scope="module")
def cargo(environment):
    def cargo(*arguments, **more):
        return run("cargo", *arguments, cwd=CRATE, CARGO_TARGET_DIR=TARGET, **environment, **more)

    return cargo


@pytest.fixture(scope="module")
def dependent(environment, tmp_path_factory):
    """The crate that the manual's commands make outside the checkout, and what they print."""
    directory = tmp_path_factory.mktemp("rust")
    environment = {**environment, "RIFT": ROOT, "CARGO_TARGET_DIR": directory / "train" / "target"}
    [commands] = snippets(MANUAL, "sh")
    return directory / "train", run("bash", "-ec", commands, cwd=directory, **environment)


def passed(output):
    return sum(map(int, re.findall(r"^test result: ok\. (\d+) passed", output, re.MULTILINE)))


def declarations_from(header, directory):
    require("rustfmt")
    run(sys.executable, CRATE / "make_sys.py", header, directory / "sys.rs")
    return (directory / "sys.rs").read_text()


def test_the_declarations_are_those_of_the_header(tmp_path):
    assert (CRATE / "src" / "sys.rs").read_text() == declarations_from(HEADER, tmp_path), (
        "run: python bindings/rust/make_sys.py capi/rift.h bindings/rust/src/sys.rs"
    )


def test_the_declarations_follow_the_header(tmp_path):
    edits = [
        ("RT_RULE_SGD = 2", "RT_RULE_SGD = 9", "pub const RT_RULE_SGD: i32 = 9;"),
        ("int32_t skipped;", "int64_t skipped;", "pub skipped: i64,"),
        ("rt_version(void)", "rt_version(const double *x)", "fn rt_version(x: *const f64)"),
    ]
    header = HEADER.read_text(encoding="utf-8")
    for old, new, _ in edits:
        header = header.replace(old, new)
    (tmp_path / "rift.h").write_text(header, encoding="utf-8")
    declarations = declarations_from(tmp_path / "rift.h", tmp_path)
    for _, _, expected in edits:
        assert expected in declarations


def test_the_api(cargo):
    assert passed(cargo("test", "--test=api")) > 0


def test_the_api_under_valgrind(cargo):
    require("valgrind")
    # Rust's runtime and OpenMP's threads hold blocks that are only "possibly" lost.
    runner = "valgrind --error-exitcode=1 --leak-check=full --errors-for-leak-kinds=definite"
    config = f"--config=target.'cfg(all())'.runner='{runner}'"
    output = cargo("test", "--test=api", config, RUST_BACKTRACE="0")
    assert passed(output) > 0
    assert "ERROR SUMMARY: 0 errors" in output


def test_the_documentation_examples(cargo):
    # Without this, rustdoc takes any error for the one that a `compile_fail` example names.
    assert passed(cargo("test", "--doc", RUSTC_BOOTSTRAP="1")) > 0


def test_the_example_trains_from_outside_the_checkout(dependent):
    crate, output = dependent
    losses = re.findall(r"loss (\S+)", output)
    assert losses[0] == "1.099"  # log(3)
    assert float(losses[-1]) < 0.1
    assert run(crate / "target" / "release" / "train", LD_LIBRARY_PATH="") in output


def test_the_training_loop_in_the_manual(dependent, environment):
    crate, _ = dependent
    (crate / "examples").mkdir()
    (crate / "examples" / "manual.rs").write_text(snippets(MANUAL, "rust")[0])
    target = crate / "target"
    run("cargo", "run", "-r", "--example=manual", cwd=crate, CARGO_TARGET_DIR=target, **environment)


@pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")
def test_a_library_of_another_abi_is_refused(dependent, tmp_path):
    source, library = tmp_path / "next.c", tmp_path / "next.so"
    source.write_text("unsigned rt_abi_version(void) { return 99; }")
    run("cc", "-shared", "-fPIC", source, "-o", library)
    result = attempt(dependent[0] / "target" / "release" / "train", LD_PRELOAD=library)
    assert result.returncode == 1
    assert "IncompatibleLibrary" in result.stdout
    assert "librift has ABI version 99" in result.stdout


def test_a_missing_library_says_what_to_do(tmp_path):
    require("cargo", "pkg-config")
    nowhere = {"PKG_CONFIG_PATH": "", "PKG_CONFIG_LIBDIR": tmp_path, "CARGO_TARGET_DIR": tmp_path}
    result = attempt("cargo", "check", cwd=CRATE, **nowhere)
    assert result.returncode != 0
    assert "librift was not found" in result.stdout
    assert "PKG_CONFIG_PATH" in result.stdout
    run("cargo", "check", cwd=CRATE, RIFT_NO_LINK="1", **nowhere)


def test_the_step_timer_answers_each_count(cargo):
    cargo("build", "--example=step_timer")
    command = [TARGET / "debug" / "examples" / "step_timer", "100", "0", "7"]
    output = subprocess.check_output(command, input="3\n1\n", text=True, timeout=60)
    assert re.fullmatch(r"\d+\n\d+\n", output)
