"""The one table of rules and options that the contract tests cover."""

from typing import NamedTuple

import pyrift
from tests import oracle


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


ADAM, ADAMW, SGD, RMSPROP = (Variant(rule, {}) for rule in ("Adam", "AdamW", "SGD", "RMSProp"))

# One per rule, each with state, for behaviour that no option affects.
RULES = [ADAM, ADAMW.using(amsgrad=True), SGD.using(momentum=0.9), RMSPROP.using(momentum=0.9)]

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
]
