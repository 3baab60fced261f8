"""The rules. In the equations p is a value, g its clipped gradient, and t counts its steps.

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
    """Adam, with weight decay added to the gradient.

        g += weight_decay * p
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        p -= learning_rate * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + epsilon)

    In every rule p is a value, g is its clipped gradient, and t counts its steps. m is the slot
    `exp_avg` and v is `exp_avg_sq`. With `amsgrad`, the divisor uses the largest v so far,
    `max_exp_avg_sq`.

    Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2014.
    https://arxiv.org/abs/1412.6980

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
    """Adam with decoupled weight decay, which leaves g alone.

        p -= learning_rate * weight_decay * p
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        p -= learning_rate * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + epsilon)

    Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019.
    https://arxiv.org/abs/1711.05101

    >>> import numpy as np
    >>> w = np.ones(1)
    >>> _ = AdamW([w], learning_rate=0.1, weight_decay=0.1).step([np.zeros(1)])
    >>> w
    array([0.99])
    """

    __slots__ = ()


@rule
class AdamWScheduleFree(Optimizer):
    """Schedule-Free AdamW, which needs no decay of the learning rate.

        rate = learning_rate * min(1, t / warmup_steps)
        v = beta2 * v + (1 - beta2) * g**2
        z -= rate * (g / (sqrt(v / (1 - beta2**t)) + epsilon) + weight_decay * p)
        x = the average of every z so far, each with a weight of t**r * max(rates)**weight_lr_power
        p = beta1 * x + (1 - beta1) * z

    Gradients are taken at p, but x is the better model. Call `eval()` to evaluate it or export it,
    and `train()` to go on. A new optimizer is in train mode. The slots are `z_offset`, which is
    z - p, and `exp_avg_sq`.

    Defazio et al., "The Road Less Scheduled", 2024. https://arxiv.org/abs/2405.15682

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
    """Stochastic gradient descent, with momentum as in torch.optim.SGD.

        g += weight_decay * p
        b = g if t == 1 else momentum * b + (1 - dampening) * g
        p -= learning_rate * (g + momentum * b if nesterov else b)

    b is the slot `momentum_buffer`. Without momentum, b is g and there is no state. torch seeds b
    at the first step that has momentum, so the two differ if it is turned on late with `dampening`.

    Sutskever et al., "On the importance of initialization and momentum in deep learning", 2013.
    http://proceedings.mlr.press/v28/sutskever13.pdf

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
    """RMSProp, as in torch.optim.RMSprop.

        g += weight_decay * p
        v = alpha * v + (1 - alpha) * g**2
        a = alpha * a + (1 - alpha) * g if centered else 0
        b = momentum * b + g / (sqrt(max(v - a**2, 0)) + epsilon)
        p -= learning_rate * b

    v is the slot `square_avg`, a is `grad_avg` and b is `momentum_buffer`.

    Hinton, "Overview of mini-batch gradient descent", lecture notes, 2012.
    https://www.cs.toronto.edu/~tijmen/csc321/slides/lecture_slides_lec6.pdf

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
    """Lion, which moves every element by the same amount.

        p -= learning_rate * (weight_decay * p + sign(beta1 * m + (1 - beta1) * g))
        m = beta2 * m + (1 - beta2) * g

    m is the slot `exp_avg`.

    Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023.
    https://arxiv.org/abs/2302.06675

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
    """Adagrad, as in torch.optim.Adagrad.

        g += weight_decay * p
        s += g**2, starting from initial_accumulator_value
        p -= learning_rate / (1 + (t - 1) * learning_rate_decay) * g / (sqrt(s) + epsilon)

    s is the slot `sum`. Give `initial_accumulator_value` to the constructor: set later, it does not
    replace a sum that has begun from another value.

    Duchi et al., "Adaptive Subgradient Methods for Online Learning and Stochastic Optimization",
    2011. https://jmlr.org/papers/v12/duchi11a.html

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
    """Muon, as in torch.optim.Muon. It steps only matrices.

        m = momentum * m + (1 - momentum) * g
        X = momentum * m + (1 - momentum) * g if nesterov else m
        X /= max(norm(X), epsilon)
        X = (a + b * X @ X.T + c * (X @ X.T)**2) @ X, `iterations` times
        p -= learning_rate * (weight_decay * p + sqrt(max(1, rows / columns)) * X)

    m is the slot `momentum_buffer`, and the norm is Frobenius's. a, b and c are the three
    coefficients, whose defaults leave singular values between about 0.7 and 1.2. `polar_express`
    takes those of Amsel et al. instead, which differ from step to step and converge to 1.
    `iterations` is from 0 to 99. With `match_rms_adamw`, 0.2 * sqrt(max(rows, columns)) takes the
    place of the square root, so that AdamW's rate suits.

    The rows are a value's first axis, or with `outputs_last` its last, and the columns are all the
    others. With `stacked`, only the last two axes are a matrix, and the others count the matrices.
    The axes may lie in any order in memory. A value with fewer than two is refused.

    Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.
    https://kellerjordan.github.io/posts/muon/

    Amsel et al., "The Polar Express: Optimal Matrix Sign Methods and Their Application to the Muon
    Algorithm", 2025. https://arxiv.org/abs/2505.16932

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
    """Adafactor, as in torch.optim.Adafactor. Those of optax and transformers are other rules.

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

    r is the slot `row_var`, c is `col_var`, and a vector's v is `variance`.

    An `epsilon1` of None (infinity in C and Go) is the machine epsilon of the parameter's type.
    Beneath the root of the least normal number, 1.1e-19 or for float64 1.5e-154, a denominator
    counts as that. So a row of zeros stays where it is even with an `epsilon1` of 1e-30 or 0, where
    torch gives NaN.

    Shazeer and Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost", 2018.
    https://arxiv.org/abs/1804.04235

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
