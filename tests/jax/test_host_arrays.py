"""JAX's CPU arrays, given to pyrift's own optimizers."""

import jax
import pytest

from tests.support import host_arrays


def in_jax(array):
    return jax.device_put(array, jax.devices("cpu")[0])


def in_jax_bfloat16(array):
    return in_jax(array).astype("bfloat16")


@pytest.mark.parametrize("form", [in_jax, in_jax_bfloat16])
def test_an_array_can_be_passed_as_a_gradient(form):
    host_arrays.check_passed_as_a_gradient(form)


def test_an_array_is_never_written():
    host_arrays.check_never_written(in_jax)
