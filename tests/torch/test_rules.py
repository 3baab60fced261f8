"""pyrift's own optimizers against torch's and lion-pytorch, on the arrays that `--device` picks."""

import lion_pytorch
import numpy as np
import pytest
import torch

from tests.reference import oracle
from tests.support.model import Model, random_arrays
from tests.support.variants import VARIANTS


@pytest.mark.parametrize("variant", [v for v in VARIANTS if "ScheduleFree" not in v.rule], ids=str)
def test_a_hundred_steps_match_torch(device, variant):
    options = oracle.DEFAULTS[variant.rule] | variant.options
    maximum = options.pop("maximum_gradient_norm")
    del options["ema_decay"]
    options["lr"] = options.pop("learning_rate")
    if "epsilon" in options:
        options["eps"] = options.pop("epsilon")
    if "beta1" in options:
        options["betas"] = options.pop("beta1"), options.pop("beta2")
    if "learning_rate_decay" in options:
        options["lr_decay"] = options.pop("learning_rate_decay")
    values = random_arrays(0, np.float64)
    model = Model(device, variant, values)
    tensors = {name: torch.tensor(value) for name, value in values.items()}
    sign = 1
    if variant.rule == "Lion":
        sign = -1 if options.pop("maximize") else 1
        peer = lion_pytorch.Lion(tensors.values(), **options)
    else:
        rule = getattr(torch.optim, variant.rule.replace("Prop", "prop"))
        peer = rule(tensors.values(), foreach=False, **options)

    for step in range(100):
        gradients = random_arrays(step + 1, np.float64)
        if step % 7 == 0:
            del gradients["bias"]
        # torch's own clipping adds 1e-6 to the norm.
        scale = sign * oracle.clip_scale(oracle.norm(gradients.values()), maximum)
        for name, tensor in tensors.items():
            tensor.grad = scale * torch.tensor(gradients[name]) if name in gradients else None
        peer.step()
        model.optimizer.step({name: device.put(g) for name, g in gradients.items()})

    state = model.optimizer.state()
    for name, value in model.values().items():
        np.testing.assert_allclose(value, tensors[name], rtol=1e-11, atol=1e-13)
        for slot in set(variant.slots) - {"ema"}:
            expected = peer.state[tensors[name]][slot]
            np.testing.assert_allclose(state[f"{slot}.{name}"], expected, rtol=1e-11, atol=1e-13)
