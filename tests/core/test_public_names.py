"""What is public names nothing private, and what version 0.1 pickled still loads."""

import pickle

import pytest

import pyrift

# pickle.dumps(StepStats(3, 5.0, 0.2, False), 0) under version 0.1
OLD_STATS = (
    b"ccopy_reg\n_reconstructor\np0\n(cpyrift._optimizer\nStepStats\np1\nc__builtin__\ntuple\np2\n"
    b"(I3\nF5.0\nF0.2\nI00\ntp3\ntp4\nRp5\n."
)


@pytest.mark.parametrize("name", sorted(set(pyrift.__all__) - {"losses", "schedules"}))
def test_a_pickle_names_the_public_place(name):
    exported = getattr(pyrift, name)
    assert b"._" not in pickle.dumps(exported, 0)
    assert pickle.loads(pickle.dumps(exported)) is exported


def test_old_step_stats_load_and_unpack_to_four():
    stats = pickle.loads(OLD_STATS)
    assert type(stats) is pyrift.StepStats
    assert [*stats] == [3, 5, 0.2, False]
