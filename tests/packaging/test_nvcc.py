"""An nvcc that cannot build the CUDA backend stops only a build that asked for CUDA."""

import json
import os
import re
import shutil

import pytest

from tests.support import builds

# What a shell script does before it runs the real nvcc, and the reason that Meson then gives.
FAULTS = {
    "old": (
        '[ "$1" = --version ] && { "$real" "$1" | sed -E "s/[0-9]+\\.[0-9]+/11.8/g"; exit; }',
        "it is version 11.8.*, and 12.0 or later is needed",
    ),
    "no C++20": ('case "$*" in *c++20*) exit 1; esac', "it fails on kernels/cuda/measure.cu"),
    "no compiler": ('[ "$1" = --version ] || exit 1', "nvcc cannot compile programs"),
}


def set_up(folder, fault, *options):
    builds.require("nvcc", "meson", "ninja")
    nvcc = folder / "nvcc"
    nvcc.write_text(f'#!/bin/sh\nreal="{shutil.which("nvcc")}"\n{fault}\nexec "$real" "$@"\n')
    nvcc.chmod(0o755)
    path = os.pathsep.join([str(folder), builds.PATH])
    return builds.attempt("meson", "setup", folder / "build", *options, PATH=path)


def cuda_commands(folder):
    commands = json.loads((folder / "build" / "compile_commands.json").read_text())
    return [entry["command"] for entry in commands if entry["file"].endswith(".cu")]


@pytest.mark.parametrize("fault", FAULTS)
def test_by_default_the_library_is_built_without_cuda(tmp_path, fault):
    result = set_up(tmp_path, FAULTS[fault][0])
    assert result.returncode == 0, result.stdout
    assert re.search(r"CUDA *: NO", result.stdout)
    assert not cuda_commands(tmp_path)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_build_that_asks_for_cuda_fails_with_the_reason(tmp_path, fault):
    script, reason = FAULTS[fault]
    result = set_up(tmp_path, script, "-Dcuda=enabled")
    assert result.returncode != 0
    assert re.search(f"ERROR: .*{reason}", result.stdout), result.stdout


def test_a_sound_nvcc_makes_machine_code_for_a_t4_and_later_cards(tmp_path):
    result = set_up(tmp_path, "")
    assert result.returncode == 0, result.stdout
    codes = set(re.findall(r"code=(\w+)", cuda_commands(tmp_path)[0]))
    assert codes >= {"compute_75", "sm_75", "sm_80", "sm_90"}
