"""The one table of rules, options and storage formats that the contract tests cover."""

from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16

import pyrift
from tests.reference import oracle


class Variant(NamedTuple):
    rule: str
    options: dict

    def __call__(self, parameters, **options):
        return getattr(pyrift, self.rule)(parameters, **self.options | options)

    def __str__(self):
        return "-".join([self.rule, *self.options])

    def using(self, **options):
        return Variant(self.rule, self.options | options)

    @property
    def slots(self):
        return oracle.slots(*self)


class Format(NamedTuple):
    dtype: type  # of values and gradients
    precision: str

    def __str__(self):
        return f"{np.dtype(self.dtype).name}-{self.precision}"


HALVES = [bfloat16, np.float16]
PRECISIONS = ["float32", "bfloat16", "int8"]
FORMATS = [Format(t, p) for t in (np.float32, np.float64, *HALVES) for p in PRECISIONS]
# Those with a remainder or with compact state.
CODED_FORMATS = [f for f in FORMATS if f.dtype in HALVES or f.precision != "float32"]

ADAM, ADAMW, SGD, RMSPROP = (Variant(rule, {}) for rule in ("Adam", "AdamW", "SGD", "RMSProp"))
LION, ADAGRAD = Variant("Lion", {}), Variant("Adagrad", {})
SCHEDULE_FREE = Variant("AdamWScheduleFree", {})

# One per rule, each with state, for behaviour that no option affects.
RULES = [ADAM, ADAMW.using(amsgrad=True), SGD.using(momentum=0.9), RMSPROP.using(momentum=0.9)]
RULES += [LION, ADAGRAD, SCHEDULE_FREE.using(ema_decay=0.9)]

VARIANTS = [
    *RULES,
    ADAM.using(weight_decay=0.1, maximize=True),
    ADAM.using(amsgrad=True, beta1=0.5, beta2=0.8, maximum_gradient_norm=None),
    ADAM.using(epsilon=1e-15),
    ADAMW,
    ADAMW.using(learning_rate=0.02, weight_decay=0.3, maximize=True, epsilon=1e-3),
    SGD,
    SGD.using(learning_rate=0.1, weight_decay=0.1, maximize=True, maximum_gradient_norm=0.5),
    SGD.using(momentum=0.8, dampening=0.3),
    SGD.using(momentum=0.9, nesterov=True, weight_decay=0.1),
    RMSPROP,
    RMSPROP.using(centered=True, alpha=0.9, epsilon=1e-15),
    RMSPROP.using(centered=True, momentum=0.5, weight_decay=0.1, maximize=True),
    LION.using(learning_rate=0.01, beta1=0.5, beta2=0.8, weight_decay=0.3, maximize=True),
    ADAGRAD.using(initial_accumulator_value=0.1, learning_rate_decay=0.2, weight_decay=0.1),
    SCHEDULE_FREE.using(learning_rate=0.02, warmup_steps=3, weight_decay=0.1, maximize=True),
    SCHEDULE_FREE.using(beta1=0.6, r=0.5, weight_lr_power=1.5, maximum_gradient_norm=1.0),
    ADAMW.using(ema_decay=0.999),
    SGD.using(learning_rate=0.1, ema_decay=0.25),
]
