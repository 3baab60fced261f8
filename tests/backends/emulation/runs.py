"""A small training run whose every byte can be compared, on the CPU or an emulated device."""

import numpy as np

import pyrift
from tests.backends.emulation.arrays import DeviceArray, to_device

# More than one block of each kernel, with a tail; the other type; and a single element.
TENSORS = {"wide": (70_001, np.float32), "double": (333, np.float64), "one": (1, np.float32)}


def random_arrays(seed, tensors=TENSORS):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=size).astype(dtype) for name, (size, dtype) in tensors.items()}


def on_device(arrays, **where):
    return {name: to_device(array, **where) for name, array in arrays.items()}


def make_parameters(place=on_device, tensors=TENSORS):
    values, gradients = place(random_arrays(0, tensors)), place(random_arrays(1, tensors))
    return {name: pyrift.Parameter(values[name], gradients[name]) for name in tensors}


def refill(parameters, seed):
    for name, gradient in random_arrays(seed).items():
        parameters[name].gradient.set(gradient)


def fetch(array):
    return array.get() if isinstance(array, DeviceArray) else array


def snapshot(parameters, optimizer=None):
    arrays = optimizer.state() if optimizer else {}
    for name, parameter in parameters.items():
        arrays[f"value.{name}"] = fetch(parameter.value)
        arrays[f"gradient.{name}"] = fetch(parameter.gradient)
    if optimizer:
        arrays["counts"] = np.array([optimizer.skipped_step_count, optimizer.slow_step_count])
    return {key: array.tobytes() for key, array in arrays.items()}


def differences(before, after):
    """The keys at which two snapshots differ."""
    return [key for key in before | after if before.get(key) != after.get(key)]
