"""The commands of docs/c.md, run as printed, outside the checkout."""

import importlib.util
import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import builds

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses the GNU toolchain")

PAGE = (builds.ROOT / "docs" / "c.md").read_text()
USER = {
    "RIFT": str(builds.ROOT),
    "PKG_CONFIG_PATH": "",
    "LD_LIBRARY_PATH": "",
    "CXXFLAGS": "-O0",  # the kernels compile in a fraction of the time
}
LOCAL_RANKS = {
    "OMPI_MCA_btl": "self,vader",  # shared memory
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_plm": "isolated",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


def follow(heading, folder, block=0, **environment):
    """Runs one block of commands under a heading, and gives their output."""
    commands = re.findall(r"```sh\n(.*?)```", PAGE.split(f"# {heading}\n")[1], re.DOTALL)[block]
    return builds.run("sh", "-ec", commands, cwd=folder, **USER, **environment)


def assert_trained(output):
    first, *_, last = re.findall(r"loss ([\d.]+), accuracy (\d+)%", output)
    assert float(first[0]) == pytest.approx(np.log(3), abs=1e-3)
    assert float(last[0]) < 0.1
    assert int(last[1]) >= 95


@pytest.fixture(scope="module")
def only_meson(tmp_path_factory):
    """A PATH on which Python has Meson and no other package."""
    builds.require("meson", "ninja", "pkg-config")
    python, packages = builds.bare_python(tmp_path_factory.mktemp("venv"))
    (packages / "mesonbuild").symlink_to(Path(importlib.util.find_spec("mesonbuild").origin).parent)
    meson = python.with_name("meson")
    meson.write_text(f"#!{python}\nfrom mesonbuild.mesonmain import main\nexit(main())\n")
    meson.chmod(0o755)
    python.with_name("ninja").symlink_to(shutil.which("ninja", path=builds.PATH))
    return os.pathsep.join([str(python.parent), os.defpath])


def test_installed(tmp_path, only_meson):
    assert_trained(follow("Installed", tmp_path, PATH=only_meson, PYTHONPATH=""))
    files = {path.name for path in (tmp_path / "rift").rglob("*.*")}
    assert files == {"librift.so", "librift.so.1", "rift.h", "rift.pc"}


@pytest.mark.parametrize("block", [0, 1], ids=["flags", "pkg-config"])
def test_from_the_python_package(tmp_path, block):
    builds.require("meson", "ninja", "pkg-config")
    assert_trained(follow("From the Python package", tmp_path, block))


def test_as_a_subproject(tmp_path, only_meson):
    assert_trained(follow("As a Meson subproject", tmp_path, PATH=only_meson, PYTHONPATH=""))
    commands = json.loads((tmp_path / "build" / "compile_commands.json").read_text())
    optimised = {entry["file"] for entry in commands if " -O3 " in entry["command"]}
    assert {entry["file"] for entry in commands} - optimised == {"../train.c"}

    with (tmp_path / "train.c").open("a") as source:  # librift has a private header of this name
        source.write("#include <error.h>\nvoid *from_glibc = error_at_line;\n")
    builds.run("meson", "compile", "-C", tmp_path / "build", PATH=only_meson)


def test_muon_with_cblas(tmp_path):
    builds.require("pkg-config")
    if builds.attempt("pkg-config", "openblas").returncode:
        pytest.skip("needs OpenBLAS")
    first, *_, last = numbers(follow("Muon with CBLAS", tmp_path), "loss")
    assert first > 0.1 and last < first / 1000


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """The program, and what it printed on two ranks."""
    builds.require("mpicc", "mpirun")
    folder = tmp_path_factory.mktemp("mpi")
    return folder / "sharded", follow("Sharding with MPI", folder, **LOCAL_RANKS)


def numbers(output, label):
    return [float(number) for number in re.findall(rf"{label} (-?\d+\.\d+)", output)]


def weights(output):
    return numbers(output, r"weight \d:")


def test_two_ranks_train_as_one_process_does(sharded):
    program, together = sharded
    alone = builds.run("mpirun", "-n", 1, program, **LOCAL_RANKS)
    for label in ("loss", "norm"):
        assert numbers(together, label) == pytest.approx(numbers(alone, label), abs=2e-8)
    assert numbers(together, "norm")[1] > 1  # so clipping depended on the shared norm
    assert weights(together) == pytest.approx([1, 2, 3, 4, 5, 6], abs=1e-6)


def test_a_nan_on_one_rank_stops_both(sharded):
    alone, together = (
        builds.attempt("mpirun", "-n", ranks, sharded[0], 10, **LOCAL_RANKS) for ranks in (1, 2)
    )
    assert together.returncode == 1
    assert sorted(re.findall(r"rank (\d) refused step 10:", together.stdout)) == ["0", "1"]
    assert len(weights(together.stdout)) == 6
    assert weights(together.stdout) == pytest.approx(weights(alone.stdout), abs=2e-8)
