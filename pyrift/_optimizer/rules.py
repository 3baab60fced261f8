"""The rules. In the equations, g is the clipped gradient and t counts a parameter's steps.

librift defines each rule, and `@rule` gives the class of the same name its options. The fields
here only tell type checkers their names.
"""

from typing import Any

from pyrift._ffi.native import ffi, lib
from pyrift._optimizer.multiplier import Multiplier
from pyrift._optimizer.optimizer import Optimizer
from pyrift._optimizer.parameters import Parameters
from pyrift._optimizer.signatures import OPTION, rule

__all__ = [
    "SGD",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Lion",
    "Muon",
    "RMSProp",
]


@rule
class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), with weight decay added to the gradient.

        g += weight_decay * p
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        p -= learning_rate * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + epsilon)

    With `amsgrad`, the divisor uses the largest v so far.

    >>> import numpy as np
    >>> w = np.ones(2, np.float32)
    >>> with Adam([w], learning_rate=0.01) as optimizer:
    ...     optimizer.step([np.float32([3, -4])])
    StepStats(step=1, gradient_norm=5.0, clip_scale=0.2, skipped=False)
    >>> w
    array([0.99, 1.01], dtype=float32)
    """

    __slots__ = ()
    beta1: float = OPTION
    beta2: float = OPTION
    epsilon: float = OPTION
    amsgrad: bool = OPTION

    @property
    def beta1_power(self) -> float:
        """beta1 ** step_count."""
        return self._beta_powers()[0]

    @property
    def beta2_power(self) -> float:
        """beta2 ** step_count."""
        return self._beta_powers()[1]

    def _beta_powers(self) -> list[float]:
        powers = ffi.new("double[2]")
        self._call(lib.rt_adam_beta_powers, powers, powers + 1)
        return list(powers)


@rule
class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), which leaves g alone.

        p -= learning_rate * weight_decay * p

    >>> import numpy as np
    >>> w = np.ones(1)
    >>> _ = AdamW([w], learning_rate=0.1, weight_decay=0.1).step([np.zeros(1)])
    >>> w
    array([0.99])
    """

    __slots__ = ()


@rule
class AdamWScheduleFree(Optimizer):
    """Schedule-Free AdamW (Defazio et al., 2024), which needs no decay of the learning rate.

        rate = learning_rate * min(1, t / warmup_steps)
        v = beta2 * v + (1 - beta2) * g**2
        z -= rate * (g / (sqrt(v / (1 - beta2**t)) + epsilon) + weight_decay * p)
        x = the average of every z so far, each with a weight of t**r * max(rates)**weight_lr_power
        p = beta1 * x + (1 - beta1) * z

    Gradients are taken at p, but x is the better model. Call `eval()` to evaluate it or export it,
    and `train()` to go on. A new optimizer is in train mode.

    >>> import numpy as np
    >>> w = np.ones(1)
    >>> optimizer = AdamWScheduleFree([w], learning_rate=0.1)
    >>> _ = optimizer.step([np.ones(1)]), optimizer.step([np.ones(1)])
    >>> w
    array([0.845])
    >>> optimizer.eval()
    >>> w
    array([0.85])
    """

    __slots__ = ()
    beta1: float = OPTION
    beta2: float = OPTION
    epsilon: float = OPTION
    warmup_steps: float = OPTION
    r: float = OPTION
    weight_lr_power: float = OPTION

    @property
    def training(self) -> bool:
        """False in eval mode, in which a step is refused. Loading a state also loads its mode."""
        return bool(self._query("rt_mode", lib.rt_adam_mode) == lib.RT_MODE_TRAIN)

    def train(self) -> None:
        """Moves the values to p, unless they are there."""
        if not self.training:
            self._write_values(lib.rt_adam_set_mode, lib.RT_MODE_TRAIN)

    def eval(self) -> None:
        """Moves the values to x, unless they are there."""
        if self.training:
            self._write_values(lib.rt_adam_set_mode, lib.RT_MODE_EVAL)


@rule
class SGD(Optimizer):
    """Stochastic gradient descent, with momentum (Sutskever et al., 2013) as in torch.optim.SGD.

        g += weight_decay * p
        b = g if t == 1 else momentum * b + (1 - dampening) * g
        p -= learning_rate * (g + momentum * b if nesterov else b)

    Without momentum, b is g and there is no state.

    >>> import numpy as np
    >>> w = np.ones(2)
    >>> _ = SGD([w], learning_rate=0.5).step([np.array([1.0, 4.0])])
    >>> w
    array([ 0.5, -1. ])
    """

    __slots__ = ()
    momentum: float = OPTION
    dampening: float = OPTION
    nesterov: bool = OPTION


@rule
class RMSProp(Optimizer):
    """RMSProp (Tieleman and Hinton, 2012), as in torch.optim.RMSprop.

        g += weight_decay * p
        v = alpha * v + (1 - alpha) * g**2
        a = alpha * a + (1 - alpha) * g if centered else 0
        b = momentum * b + g / (sqrt(max(v - a**2, 0)) + epsilon)
        p -= learning_rate * b

    >>> import numpy as np
    >>> w = np.ones(1)
    >>> _ = RMSProp([w]).step([np.array([100.0])])
    >>> w
    array([0.9])
    """

    __slots__ = ()
    alpha: float = OPTION
    epsilon: float = OPTION
    momentum: float = OPTION
    centered: bool = OPTION


@rule
class Lion(Optimizer):
    """Lion (Chen et al., 2023), which moves every element by the same amount.

        p -= learning_rate * (weight_decay * p + sign(beta1 * m + (1 - beta1) * g))
        m = beta2 * m + (1 - beta2) * g

    >>> import numpy as np
    >>> w = np.ones(1)
    >>> _ = Lion([w], learning_rate=0.1, weight_decay=0.5).step([np.array([-0.1])])
    >>> w
    array([1.05])
    """

    __slots__ = ()
    beta1: float = OPTION
    beta2: float = OPTION


@rule
class Adagrad(Optimizer):
    """Adagrad (Duchi et al., 2011), as in torch.optim.Adagrad.

        g += weight_decay * p
        s += g**2, starting from initial_accumulator_value
        p -= learning_rate / (1 + (t - 1) * learning_rate_decay) * g / (sqrt(s) + epsilon)

    >>> import numpy as np
    >>> w = np.ones(1)
    >>> _ = Adagrad([w], learning_rate=0.5, initial_accumulator_value=16).step([np.array([3.0])])
    >>> w
    array([0.7])
    """

    __slots__ = ()
    learning_rate_decay: float = OPTION
    initial_accumulator_value: float = OPTION
    epsilon: float = OPTION


class _Multiplying(Optimizer):
    """An optimizer whose steps take matrix products, from the library of its first value."""

    __slots__ = ("_multiplier",)

    def __init__(self, parameters: Parameters, **options: Any) -> None:
        super().__init__(parameters, **options)
        binding = self._open()
        self._multiplier = Multiplier(binding.values.libraries[0], binding.device)
        self._multiplier.attach(self._handle)

    def close(self) -> None:
        super().close()
        if not self._release.alive:  # else a step is still running, and has called this
            self._multiplier.release_workspace()


@rule
class Muon(_Multiplying):
    """Muon (Jordan et al., 2024), as in torch.optim.Muon. It steps only matrices.

        m = momentum * m + (1 - momentum) * g
        X = momentum * m + (1 - momentum) * g if nesterov else m
        X /= max(norm(X), epsilon)
        X = (a + b * X @ X.T + c * (X @ X.T)**2) @ X, `iterations` times
        p -= learning_rate * (weight_decay * p + sqrt(max(1, rows / columns)) * X)

    a, b and c are the three coefficients, or with `polar_express` those of Amsel et al. (2025),
    which differ from step to step. With `match_rms_adamw`, 0.2 * sqrt(max(rows, columns)) takes the
    place of the square root, so that AdamW's rate suits.

    The rows are a value's first axis, or with `outputs_last` its last, and the columns are all the
    others. With `stacked`, only the last two axes are a matrix, and the others count the matrices.

    >>> import numpy as np
    >>> w = np.zeros((2, 2))
    >>> _ = Muon([w], learning_rate=1).step([np.diag([100.0, -1.0])])
    >>> w.diagonal().round(1)
    array([-0.7,  0.7])
    """

    __slots__ = ()
    momentum: float = OPTION
    nesterov: bool = OPTION
    epsilon: float = OPTION
    match_rms_adamw: bool = OPTION
    stacked: bool = OPTION
    outputs_last: bool = OPTION
    iterations: float = OPTION
    polar_express: bool = OPTION
    coefficient_a: float = OPTION
    coefficient_b: float = OPTION
    coefficient_c: float = OPTION


@rule
class Adafactor(Optimizer):
    """Adafactor (Shazeer and Stern, 2018), as in torch.optim.Adafactor.

    A parameter of two axes or more is a stack of matrices, and keeps only the means of its second
    moment along their rows and columns. rms is the root mean square over the whole parameter.

        w = t**beta2_decay
        r += w * (mean(g**2, axis=-1) - r)
        c += w * (mean(g**2, axis=-2) - c)
        v = r * c / max(mean(r, axis=-2), epsilon1)     # a vector has v += w * (g**2 - v)
        u = g / max(sqrt(v), epsilon1)
        u /= max(1, rms(u) / update_threshold)
        p -= min(learning_rate, t**-0.5) * max(rms(p), epsilon2) * u
             + learning_rate * weight_decay * p

    An `epsilon1` of None is the machine epsilon of the parameter's type.

    >>> import numpy as np
    >>> w = np.full((2, 3), 10.0)
    >>> optimizer = Adafactor({"w": w})
    >>> _ = optimizer.step({"w": np.ones((2, 3))})
    >>> w[0], optimizer.state()["row_var.w"].shape
    (array([9.9, 9.9, 9.9]), (2, 1))
    """

    __slots__ = ()
    beta2_decay: float = OPTION
    epsilon1: float | None = OPTION
    epsilon2: float = OPTION
    update_threshold: float = OPTION
