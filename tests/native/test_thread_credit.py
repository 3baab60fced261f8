"""Calls leave threads alone while those lose time. thread_credit.c explains the actions."""

import sys
from pathlib import Path

import pytest

from tests.support import builds

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses the GNU toolchain")


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    program = tmp_path_factory.mktemp("credit") / "program"
    sources = (
        Path(__file__).with_name("thread_credit.c"),
        "kernels/cpu/parallel.c",
        "kernels/cpu/team.c",
        "kernels/forks.c",
    )
    builds.run("cc", "-I.", "-fopenmp", "-Wl,--wrap=clock_gettime", *sources, "-o", program)
    return lambda actions: builds.run(program, *actions.split(), OMP_NUM_THREADS="2")


def test_threads_that_save_time_are_always_used(calls):
    assert calls("5 " * 100) == "T" * 100


def test_gains_pay_for_an_occasional_stall(calls):
    assert calls("5 5 5 5 5 5 40 " * 10) == "T" * 70


def test_a_loss_brings_a_rest_in_proportion(calls):
    # There are 20 ms of credit at the start, so the first call leaves a shortfall of 2 ms.
    assert calls("32 +199 5") == "T1"
    assert calls("32 +200 5 5") == "TTT"


def test_threads_that_always_lose_cost_one_part_in_a_hundred(calls):
    teams = calls("30 " * 5000).count("T")
    assert 0.005 < teams * 20 / (5000 * 10) < 0.011


def test_old_gains_hide_at_most_a_fifth_of_a_second(calls):
    assert calls("5 " * 1000 + "30 " * 12) == "T" * 1011 + "1"


def test_one_long_stall_brings_at_most_three_seconds_of_rest(calls):
    assert calls("60000 +2990 5 5") == "T1T"


def test_a_thread_count_that_was_set_is_obeyed(calls):
    assert calls("100 5 =2 100 100 =0 5") == "T1TT1"
