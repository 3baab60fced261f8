import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)  # only possible before JAX's first computation


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield
