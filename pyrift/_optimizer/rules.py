"""The rules. In the equations, g is the clipped gradient and t counts a parameter's steps."""

from typing import Unpack

from pyrift._ffi.native import ffi, lib
from pyrift._optimizer.optimizer import Optimizer
from pyrift._optimizer.options import CommonOptions, Flag, Number
from pyrift._optimizer.parameters import Parameters


class AdamOptions(CommonOptions, total=False):
    beta1: float
    beta2: float
    epsilon: float
    amsgrad: bool


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), with weight decay added to the gradient.

        g += weight_decay * p
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        p -= learning_rate * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + epsilon)

    Defaults: learning_rate=1e-3, beta1=0.9, beta2=0.999, epsilon=1e-8, weight_decay=0,
    amsgrad=False (divide by the largest v so far), maximum_gradient_norm=1. See `Optimizer`.

    >>> import numpy as np
    >>> w = np.ones(2, np.float32)
    >>> with Adam([w], learning_rate=0.01) as optimizer:
    ...     optimizer.step([np.float32([3, -4])])
    StepStats(step=1, gradient_norm=5.0, clip_scale=0.2, skipped=False)
    >>> w
    array([0.99, 1.01], dtype=float32)
    """

    __slots__ = ()
    _initialize_options = lib.rt_adam_options_init
    beta1 = Number()
    beta2 = Number()
    epsilon = Number()
    amsgrad = Flag()

    def __init__(self, parameters: Parameters, **options: Unpack[AdamOptions]) -> None:
        super().__init__(parameters, **options)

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


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), which leaves g alone.

        p -= learning_rate * weight_decay * p

    The defaults are Adam's, but for weight_decay=0.01.

    >>> import numpy as np
    >>> w = np.ones(1)
    >>> _ = AdamW([w], learning_rate=0.1, weight_decay=0.1).step([np.zeros(1)])
    >>> w
    array([0.99])
    """

    __slots__ = ()
    _initialize_options = lib.rt_adamw_options_init


class SGDOptions(CommonOptions, total=False):
    momentum: float
    dampening: float
    nesterov: bool


class SGD(Optimizer):
    """Stochastic gradient descent, with momentum as in torch.optim.SGD.

        g += weight_decay * p
        b = g if t == 1 else momentum * b + (1 - dampening) * g
        p -= learning_rate * (g + momentum * b if nesterov else b)

    Without momentum, b is g and there is no state. Defaults: learning_rate=1e-3, momentum=0,
    dampening=0, nesterov=False, weight_decay=0, maximum_gradient_norm=None. See `Optimizer`.

    >>> import numpy as np
    >>> w = np.ones(2)
    >>> _ = SGD([w], learning_rate=0.5).step([np.array([1.0, 4.0])])
    >>> w
    array([ 0.5, -1. ])
    """

    __slots__ = ()
    _initialize_options = lib.rt_sgd_options_init
    momentum = Number()
    dampening = Number()
    nesterov = Flag()

    def __init__(self, parameters: Parameters, **options: Unpack[SGDOptions]) -> None:
        super().__init__(parameters, **options)


class RMSPropOptions(CommonOptions, total=False):
    alpha: float
    epsilon: float
    momentum: float
    centered: bool


class RMSProp(Optimizer):
    """RMSProp (Tieleman and Hinton, 2012), as in torch.optim.RMSprop.

        g += weight_decay * p
        v = alpha * v + (1 - alpha) * g**2
        a = alpha * a + (1 - alpha) * g if centered else 0
        b = momentum * b + g / (sqrt(max(v - a**2, 0)) + epsilon)
        p -= learning_rate * b

    Defaults: learning_rate=1e-2, alpha=0.99, epsilon=1e-8, momentum=0, centered=False,
    weight_decay=0, maximum_gradient_norm=None. See `Optimizer`.

    >>> import numpy as np
    >>> w = np.ones(1)
    >>> _ = RMSProp([w]).step([np.array([100.0])])
    >>> w
    array([0.9])
    """

    __slots__ = ()
    _initialize_options = lib.rt_rmsprop_options_init
    alpha = Number()
    epsilon = Number()
    momentum = Number()
    centered = Flag()

    def __init__(self, parameters: Parameters, **options: Unpack[RMSPropOptions]) -> None:
        super().__init__(parameters, **options)
