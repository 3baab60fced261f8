//! The rules and their options.

// Generated from librift by bindings/make_rules.py. Do not edit.

use crate::Options;

/// The names of the rules, for [`Options::for_rule`].
pub const RULES: &[&str] = &[
    "Adam",
    "AdamW",
    "SGD",
    "RMSProp",
    "Lion",
    "Adagrad",
    "AdamWScheduleFree",
    "Muon",
    "Adafactor",
];

impl Options {
    /// Adam, whose weight decay reaches its state. It starts with learning_rate 0.001,
    /// maximum_gradient_norm 1, beta1 0.9, beta2 0.999 and epsilon 1e-8, and its other options at 0
    /// or off. Its state is made of exp_avg, exp_avg_sq, max_exp_avg_sq and ema, as the options
    /// need.
    pub fn adam() -> Self {
        Self::for_rule("Adam")
    }

    /// AdamW, whose weight decay acts on the values alone. It starts with learning_rate 0.001,
    /// weight_decay 0.01, maximum_gradient_norm 1, beta1 0.9, beta2 0.999 and epsilon 1e-8, and its
    /// other options at 0 or off. Its state is made of exp_avg, exp_avg_sq, max_exp_avg_sq and ema,
    /// as the options need.
    pub fn adamw() -> Self {
        Self::for_rule("AdamW")
    }

    /// SGD, whose weight decay reaches its state. It starts with learning_rate 0.001, and its other
    /// options at 0 or off. Its state is made of momentum_buffer and ema, as the options need.
    pub fn sgd() -> Self {
        Self::for_rule("SGD")
    }

    /// RMSProp, whose weight decay reaches its state. It starts with learning_rate 0.01, alpha 0.99
    /// and epsilon 1e-8, and its other options at 0 or off. Its state is made of square_avg,
    /// momentum_buffer, grad_avg and ema, as the options need.
    pub fn rmsprop() -> Self {
        Self::for_rule("RMSProp")
    }

    /// Lion, whose weight decay acts on the values alone. It starts with learning_rate 0.0001,
    /// beta1 0.9 and beta2 0.99, and its other options at 0 or off. Its state is made of exp_avg
    /// and ema, as the options need.
    pub fn lion() -> Self {
        Self::for_rule("Lion")
    }

    /// Adagrad, whose weight decay reaches its state. It starts with learning_rate 0.01 and epsilon
    /// 1e-10, and its other options at 0 or off. Its state is made of sum and ema, as the options
    /// need.
    pub fn adagrad() -> Self {
        Self::for_rule("Adagrad")
    }

    /// AdamWScheduleFree, whose weight decay reaches its state. It starts with learning_rate
    /// 0.0025, beta1 0.9, beta2 0.999, epsilon 1e-8 and weight_lr_power 2, and its other options at
    /// 0 or off. Its state is made of exp_avg_sq, z_offset and ema, as the options need.
    pub fn adamw_schedule_free() -> Self {
        Self::for_rule("AdamWScheduleFree")
    }

    /// Muon, whose weight decay acts on the values alone. It starts with learning_rate 0.001,
    /// weight_decay 0.1, momentum 0.95, nesterov on, epsilon 1e-7, iterations 5, coefficient_a
    /// 3.4445, coefficient_b -4.775 and coefficient_c 2.0315, and its other options at 0 or off.
    /// Its state is made of momentum_buffer and ema, as the options need.
    pub fn muon() -> Self {
        Self::for_rule("Muon")
    }

    /// Adafactor, whose weight decay acts on the values alone. It starts with learning_rate 0.01,
    /// beta2_decay -0.8, epsilon2 0.001 and update_threshold 1, and its other options at 0 or off.
    /// Its state is made of variance, row_var, col_var and ema, as the options need.
    pub fn adafactor() -> Self {
        Self::for_rule("Adafactor")
    }

    /// The size of a step; read from a group, it includes the group's scale. Adam, AdamW, SGD and
    /// Muon: finite and at least 0, and 0.001 by default. RMSProp, Adagrad and Adafactor: finite
    /// and at least 0, and 0.01 by default. Lion: finite and at least 0, and 0.0001 by default.
    /// AdamWScheduleFree: finite and at least 0, and 0.0025 by default. A group cannot have its
    /// own.
    pub fn learning_rate(self, value: f64) -> Self {
        self.with(settings::LEARNING_RATE, value)
    }

    /// Adam, SGD, RMSProp, Lion, Adagrad, AdamWScheduleFree and Adafactor: finite and at least 0,
    /// and 0 by default. AdamW: finite and at least 0, and 0.01 by default. Muon: finite and at
    /// least 0, and 0.1 by default.
    pub fn weight_decay(self, value: f64) -> Self {
        self.with(settings::WEIGHT_DECAY, value)
    }

    /// Steps up the gradient instead of down. Every rule: off by default.
    pub fn maximize(self, value: bool) -> Self {
        self.with(settings::MAXIMIZE, value)
    }

    /// The L2 norm to which all gradients together are clipped. Adam and AdamW: above 0, and 1 by
    /// default. SGD, RMSProp, Lion, Adagrad, AdamWScheduleFree, Muon and Adafactor: above 0, and
    /// off by default. A group cannot have its own.
    pub fn maximum_gradient_norm(self, value: impl Into<Option<f64>>) -> Self {
        self.with(settings::MAXIMUM_GRADIENT_NORM, value.into())
    }

    /// The decay of a moving average of the values, which 0 turns off. Every rule: in [0, 1), and 0
    /// by default.
    pub fn ema_decay(self, value: f64) -> Self {
        self.with(settings::EMA_DECAY, value)
    }

    /// The weight of the first moment against the new gradient. Adam, AdamW and Lion: in [0, 1),
    /// and 0.9 by default. AdamWScheduleFree: in [1e-6, 1], and 0.9 by default.
    pub fn beta1(self, value: f64) -> Self {
        self.with(settings::BETA1, value)
    }

    /// The decay of the second moment, or of Lion's only one. Adam, AdamW and AdamWScheduleFree: in
    /// [0, 1), and 0.999 by default. Lion: in [0, 1), and 0.99 by default.
    pub fn beta2(self, value: f64) -> Self {
        self.with(settings::BETA2, value)
    }

    /// Added to the denominator, or for Muon the least that it can be. Adam, AdamW, RMSProp and
    /// AdamWScheduleFree: finite and above 0, and 1e-8 by default. Adagrad: finite and above 0, and
    /// 1e-10 by default. Muon: finite and above 0, and 1e-7 by default.
    pub fn epsilon(self, value: f64) -> Self {
        self.with(settings::EPSILON, value)
    }

    /// Divides by the largest second moment so far. Adam and AdamW: off by default.
    pub fn amsgrad(self, value: bool) -> Self {
        self.with(settings::AMSGRAD, value)
    }

    /// SGD and RMSProp: finite and at least 0, and 0 by default. Muon: finite and at least 0, and
    /// 0.95 by default.
    pub fn momentum(self, value: f64) -> Self {
        self.with(settings::MOMENTUM, value)
    }

    /// The share of each gradient that the momentum leaves out. SGD: finite, and 0 by default.
    pub fn dampening(self, value: f64) -> Self {
        self.with(settings::DAMPENING, value)
    }

    /// Looks ahead, for which SGD needs a momentum and no dampening. SGD: off by default. Muon: on
    /// by default.
    pub fn nesterov(self, value: bool) -> Self {
        self.with(settings::NESTEROV, value)
    }

    /// The decay of the mean square. RMSProp: in [0, 1), and 0.99 by default.
    pub fn alpha(self, value: f64) -> Self {
        self.with(settings::ALPHA, value)
    }

    /// Divides by the gradient's standard deviation. RMSProp: off by default.
    pub fn centered(self, value: bool) -> Self {
        self.with(settings::CENTERED, value)
    }

    /// Adagrad: finite and at least 0, and 0 by default.
    pub fn learning_rate_decay(self, value: f64) -> Self {
        self.with(settings::LEARNING_RATE_DECAY, value)
    }

    /// Adagrad: in [0, 1e38], and 0 by default.
    pub fn initial_accumulator_value(self, value: f64) -> Self {
        self.with(settings::INITIAL_ACCUMULATOR_VALUE, value)
    }

    /// The steps over which the rate rises from 0. AdamWScheduleFree: finite and at least 0, and 0
    /// by default.
    pub fn warmup_steps(self, value: f64) -> Self {
        self.with(settings::WARMUP_STEPS, value)
    }

    /// The power of the step count in the weights of Schedule-Free's average. AdamWScheduleFree:
    /// finite, and 0 by default.
    pub fn r(self, value: f64) -> Self {
        self.with(settings::R, value)
    }

    /// The power of the rate in the weights of Schedule-Free's average. AdamWScheduleFree: finite
    /// and at least 0, and 2 by default.
    pub fn weight_lr_power(self, value: f64) -> Self {
        self.with(settings::WEIGHT_LR_POWER, value)
    }

    /// Scales Muon's update to the usual size of AdamW's, so that its rate suits. Muon: off by
    /// default.
    pub fn match_rms_adamw(self, value: bool) -> Self {
        self.with(settings::MATCH_RMS_ADAMW, value)
    }

    /// Takes the last two axes for a matrix, and the others for a stack of them. Muon: off by
    /// default.
    pub fn stacked(self, value: bool) -> Self {
        self.with(settings::STACKED, value)
    }

    /// Takes a matrix's last axis for its rows, and not its first. Muon: off by default.
    pub fn outputs_last(self, value: bool) -> Self {
        self.with(settings::OUTPUTS_LAST, value)
    }

    /// The steps of the Newton-Schulz iteration. Muon: a whole number in [0, 99], and 5 by default.
    pub fn iterations(self, value: f64) -> Self {
        self.with(settings::ITERATIONS, value)
    }

    /// Gives each of those steps its own coefficients, in place of the three. Muon: off by default.
    pub fn polar_express(self, value: bool) -> Self {
        self.with(settings::POLAR_EXPRESS, value)
    }

    /// The coefficient of x in the iteration's polynomial. Muon: finite, and 3.4445 by default.
    pub fn coefficient_a(self, value: f64) -> Self {
        self.with(settings::COEFFICIENT_A, value)
    }

    /// The coefficient of the cube. Muon: finite, and -4.775 by default.
    pub fn coefficient_b(self, value: f64) -> Self {
        self.with(settings::COEFFICIENT_B, value)
    }

    /// The coefficient of the fifth power. Muon: finite, and 2.0315 by default.
    pub fn coefficient_c(self, value: f64) -> Self {
        self.with(settings::COEFFICIENT_C, value)
    }

    /// The power of the step count that gives a new square's weight in the mean. Adafactor: finite
    /// and at most 0, and -0.8 by default.
    pub fn beta2_decay(self, value: f64) -> Self {
        self.with(settings::BETA2_DECAY, value)
    }

    /// The least that a denominator can be; when off, the value type's machine epsilon. Adafactor:
    /// at least 0, and off by default.
    pub fn epsilon1(self, value: impl Into<Option<f64>>) -> Self {
        self.with(settings::EPSILON1, value.into())
    }

    /// The least size that a tensor counts as having, since its step is relative to that.
    /// Adafactor: finite and at least 0, and 0.001 by default.
    pub fn epsilon2(self, value: f64) -> Self {
        self.with(settings::EPSILON2, value)
    }

    /// The root mean square to which a tensor's direction is clipped. Adafactor: finite and at
    /// least 1, and 1 by default.
    pub fn update_threshold(self, value: f64) -> Self {
        self.with(settings::UPDATE_THRESHOLD, value)
    }
}

pub(crate) mod settings {
    use crate::setting::{Setting, flag, limit, number};

    /// The size of a step; read from a group, it includes the group's scale. Adam, AdamW, SGD and
    /// Muon: finite and at least 0, and 0.001 by default. RMSProp, Adagrad and Adafactor: finite
    /// and at least 0, and 0.01 by default. Lion: finite and at least 0, and 0.0001 by default.
    /// AdamWScheduleFree: finite and at least 0, and 0.0025 by default. A group cannot have its
    /// own.
    pub const LEARNING_RATE: Setting<f64> = number(c"learning_rate");
    /// A group's rate over the optimizer's, a ratio that a schedule keeps. Every rule: finite and
    /// at least 0, and 1 by default. Only a group can be given it.
    pub const LEARNING_RATE_SCALE: Setting<f64> = number(c"learning_rate_scale");
    /// Adam, SGD, RMSProp, Lion, Adagrad, AdamWScheduleFree and Adafactor: finite and at least 0,
    /// and 0 by default. AdamW: finite and at least 0, and 0.01 by default. Muon: finite and at
    /// least 0, and 0.1 by default.
    pub const WEIGHT_DECAY: Setting<f64> = number(c"weight_decay");
    /// Steps up the gradient instead of down. Every rule: off by default.
    pub const MAXIMIZE: Setting<bool> = flag(c"maximize");
    /// The L2 norm to which all gradients together are clipped. Adam and AdamW: above 0, and 1 by
    /// default. SGD, RMSProp, Lion, Adagrad, AdamWScheduleFree, Muon and Adafactor: above 0, and
    /// off by default. A group cannot have its own.
    pub const MAXIMUM_GRADIENT_NORM: Setting<Option<f64>> = limit(c"maximum_gradient_norm");
    /// The decay of a moving average of the values, which 0 turns off. Every rule: in [0, 1), and 0
    /// by default.
    pub const EMA_DECAY: Setting<f64> = number(c"ema_decay");
    /// The weight of the first moment against the new gradient. Adam, AdamW and Lion: in [0, 1),
    /// and 0.9 by default. AdamWScheduleFree: in [1e-6, 1], and 0.9 by default.
    pub const BETA1: Setting<f64> =
        number(c"beta1").only_in(&["Adam", "AdamW", "Lion", "AdamWScheduleFree"]);
    /// The decay of the second moment, or of Lion's only one. Adam, AdamW and AdamWScheduleFree: in
    /// [0, 1), and 0.999 by default. Lion: in [0, 1), and 0.99 by default.
    pub const BETA2: Setting<f64> =
        number(c"beta2").only_in(&["Adam", "AdamW", "Lion", "AdamWScheduleFree"]);
    /// Added to the denominator, or for Muon the least that it can be. Adam, AdamW, RMSProp and
    /// AdamWScheduleFree: finite and above 0, and 1e-8 by default. Adagrad: finite and above 0, and
    /// 1e-10 by default. Muon: finite and above 0, and 1e-7 by default.
    pub const EPSILON: Setting<f64> = number(c"epsilon").only_in(&[
        "Adam",
        "AdamW",
        "RMSProp",
        "Adagrad",
        "AdamWScheduleFree",
        "Muon",
    ]);
    /// Divides by the largest second moment so far. Adam and AdamW: off by default.
    pub const AMSGRAD: Setting<bool> = flag(c"amsgrad").only_in(&["Adam", "AdamW"]);
    /// SGD and RMSProp: finite and at least 0, and 0 by default. Muon: finite and at least 0, and
    /// 0.95 by default.
    pub const MOMENTUM: Setting<f64> = number(c"momentum").only_in(&["SGD", "RMSProp", "Muon"]);
    /// The share of each gradient that the momentum leaves out. SGD: finite, and 0 by default.
    pub const DAMPENING: Setting<f64> = number(c"dampening").only_in(&["SGD"]);
    /// Looks ahead, for which SGD needs a momentum and no dampening. SGD: off by default. Muon: on
    /// by default.
    pub const NESTEROV: Setting<bool> = flag(c"nesterov").only_in(&["SGD", "Muon"]);
    /// The decay of the mean square. RMSProp: in [0, 1), and 0.99 by default.
    pub const ALPHA: Setting<f64> = number(c"alpha").only_in(&["RMSProp"]);
    /// Divides by the gradient's standard deviation. RMSProp: off by default.
    pub const CENTERED: Setting<bool> = flag(c"centered").only_in(&["RMSProp"]);
    /// Adagrad: finite and at least 0, and 0 by default.
    pub const LEARNING_RATE_DECAY: Setting<f64> =
        number(c"learning_rate_decay").only_in(&["Adagrad"]);
    /// Adagrad: in [0, 1e38], and 0 by default.
    pub const INITIAL_ACCUMULATOR_VALUE: Setting<f64> =
        number(c"initial_accumulator_value").only_in(&["Adagrad"]);
    /// The steps over which the rate rises from 0. AdamWScheduleFree: finite and at least 0, and 0
    /// by default.
    pub const WARMUP_STEPS: Setting<f64> = number(c"warmup_steps").only_in(&["AdamWScheduleFree"]);
    /// The power of the step count in the weights of Schedule-Free's average. AdamWScheduleFree:
    /// finite, and 0 by default.
    pub const R: Setting<f64> = number(c"r").only_in(&["AdamWScheduleFree"]);
    /// The power of the rate in the weights of Schedule-Free's average. AdamWScheduleFree: finite
    /// and at least 0, and 2 by default.
    pub const WEIGHT_LR_POWER: Setting<f64> =
        number(c"weight_lr_power").only_in(&["AdamWScheduleFree"]);
    /// Scales Muon's update to the usual size of AdamW's, so that its rate suits. Muon: off by
    /// default.
    pub const MATCH_RMS_ADAMW: Setting<bool> = flag(c"match_rms_adamw").only_in(&["Muon"]);
    /// Takes the last two axes for a matrix, and the others for a stack of them. Muon: off by
    /// default.
    pub const STACKED: Setting<bool> = flag(c"stacked").only_in(&["Muon"]);
    /// Takes a matrix's last axis for its rows, and not its first. Muon: off by default.
    pub const OUTPUTS_LAST: Setting<bool> = flag(c"outputs_last").only_in(&["Muon"]);
    /// The steps of the Newton-Schulz iteration. Muon: a whole number in [0, 99], and 5 by default.
    pub const ITERATIONS: Setting<f64> = number(c"iterations").only_in(&["Muon"]);
    /// Gives each of those steps its own coefficients, in place of the three. Muon: off by default.
    pub const POLAR_EXPRESS: Setting<bool> = flag(c"polar_express").only_in(&["Muon"]);
    /// The coefficient of x in the iteration's polynomial. Muon: finite, and 3.4445 by default.
    pub const COEFFICIENT_A: Setting<f64> = number(c"coefficient_a").only_in(&["Muon"]);
    /// The coefficient of the cube. Muon: finite, and -4.775 by default.
    pub const COEFFICIENT_B: Setting<f64> = number(c"coefficient_b").only_in(&["Muon"]);
    /// The coefficient of the fifth power. Muon: finite, and 2.0315 by default.
    pub const COEFFICIENT_C: Setting<f64> = number(c"coefficient_c").only_in(&["Muon"]);
    /// The power of the step count that gives a new square's weight in the mean. Adafactor: finite
    /// and at most 0, and -0.8 by default.
    pub const BETA2_DECAY: Setting<f64> = number(c"beta2_decay").only_in(&["Adafactor"]);
    /// The least that a denominator can be; when off, the value type's machine epsilon. Adafactor:
    /// at least 0, and off by default.
    pub const EPSILON1: Setting<Option<f64>> = limit(c"epsilon1").only_in(&["Adafactor"]);
    /// The least size that a tensor counts as having, since its step is relative to that.
    /// Adafactor: finite and at least 0, and 0.001 by default.
    pub const EPSILON2: Setting<f64> = number(c"epsilon2").only_in(&["Adafactor"]);
    /// The root mean square to which a tensor's direction is clipped. Adafactor: finite and at
    /// least 1, and 1 by default.
    pub const UPDATE_THRESHOLD: Setting<f64> = number(c"update_threshold").only_in(&["Adafactor"]);
}
