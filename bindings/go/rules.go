// Code generated from librift by bindings/make_rules.py. DO NOT EDIT.

package rift

// Rules returns the names of the rules, for [New].
func Rules() []string {
	return []string{"Adam", "AdamW", "SGD", "RMSProp", "Lion", "Adagrad", "AdamWScheduleFree"}
}

// NewAdam is [New] for Adam, whose weight decay reaches its state. It starts with learning_rate
// 0.001, maximum_gradient_norm 1, beta1 0.9, beta2 0.999 and epsilon 1e-8, and its other
// options at 0 or off. Its state is made of exp_avg, exp_avg_sq, max_exp_avg_sq and ema, as the
// options need.
func NewAdam[T Float](parameters []Parameter[T], options ...Option) (*Optimizer[T], error) {
	return New("Adam", parameters, options...)
}

// NewAdamW is [New] for AdamW, whose weight decay acts on the values alone. It starts with
// learning_rate 0.001, weight_decay 0.01, maximum_gradient_norm 1, beta1 0.9, beta2 0.999 and
// epsilon 1e-8, and its other options at 0 or off. Its state is made of exp_avg, exp_avg_sq,
// max_exp_avg_sq and ema, as the options need.
func NewAdamW[T Float](parameters []Parameter[T], options ...Option) (*Optimizer[T], error) {
	return New("AdamW", parameters, options...)
}

// NewSGD is [New] for SGD, whose weight decay reaches its state. It starts with learning_rate
// 0.001, and its other options at 0 or off. Its state is made of momentum_buffer and ema, as
// the options need.
func NewSGD[T Float](parameters []Parameter[T], options ...Option) (*Optimizer[T], error) {
	return New("SGD", parameters, options...)
}

// NewRMSProp is [New] for RMSProp, whose weight decay reaches its state. It starts with
// learning_rate 0.01, alpha 0.99 and epsilon 1e-8, and its other options at 0 or off. Its state
// is made of square_avg, momentum_buffer, grad_avg and ema, as the options need.
func NewRMSProp[T Float](parameters []Parameter[T], options ...Option) (*Optimizer[T], error) {
	return New("RMSProp", parameters, options...)
}

// NewLion is [New] for Lion, whose weight decay acts on the values alone. It starts with
// learning_rate 0.0001, beta1 0.9 and beta2 0.99, and its other options at 0 or off. Its state
// is made of exp_avg and ema, as the options need.
func NewLion[T Float](parameters []Parameter[T], options ...Option) (*Optimizer[T], error) {
	return New("Lion", parameters, options...)
}

// NewAdagrad is [New] for Adagrad, whose weight decay reaches its state. It starts with
// learning_rate 0.01 and epsilon 1e-10, and its other options at 0 or off. Its state is made of
// sum and ema, as the options need.
func NewAdagrad[T Float](parameters []Parameter[T], options ...Option) (*Optimizer[T], error) {
	return New("Adagrad", parameters, options...)
}

// NewAdamWScheduleFree is [New] for AdamWScheduleFree, whose weight decay reaches its state. It
// starts with learning_rate 0.0025, beta1 0.9, beta2 0.999, epsilon 1e-8 and weight_lr_power 2,
// and its other options at 0 or off. Its state is made of z_offset, exp_avg_sq and ema, as the
// options need.
func NewAdamWScheduleFree[T Float](parameters []Parameter[T], options ...Option) (*Optimizer[T], error) {
	return New("AdamWScheduleFree", parameters, options...)
}

// LearningRate sets "learning_rate". The size of a step; read from a group, it includes the
// group's scale. Adam, AdamW and SGD: finite and at least 0, and 0.001 by default. RMSProp and
// Adagrad: finite and at least 0, and 0.01 by default. Lion: finite and at least 0, and 0.0001
// by default. AdamWScheduleFree: finite and at least 0, and 0.0025 by default. A group cannot
// have its own.
func LearningRate(value float64) Hyperparameter {
	return Named("learning_rate", value)
}

// LearningRateScale sets "learning_rate_scale". A group's rate over the optimizer's, a ratio
// that a schedule keeps. Every rule: finite and at least 0, and 1 by default. Only a group can
// be given it.
func LearningRateScale(value float64) Hyperparameter {
	return Named("learning_rate_scale", value)
}

// WeightDecay sets "weight_decay". Adam, SGD, RMSProp, Lion, Adagrad and AdamWScheduleFree:
// finite and at least 0, and 0 by default. AdamW: finite and at least 0, and 0.01 by default.
func WeightDecay(value float64) Hyperparameter {
	return Named("weight_decay", value)
}

// Maximize sets "maximize". Steps up the gradient instead of down. Every rule: off by default.
func Maximize(on bool) Hyperparameter {
	return flag("maximize", on)
}

// MaximumGradientNorm sets "maximum_gradient_norm". The L2 norm to which all gradients together
// are clipped. Adam and AdamW: above 0, and 1 by default. SGD, RMSProp, Lion, Adagrad and
// AdamWScheduleFree: above 0, and off by default. A group cannot have its own.
func MaximumGradientNorm(value float64) Hyperparameter {
	return Named("maximum_gradient_norm", value)
}

// EMADecay sets "ema_decay". The decay of a moving average of the values, which 0 turns off.
// Every rule: in [0, 1), and 0 by default.
func EMADecay(value float64) Hyperparameter {
	return Named("ema_decay", value)
}

// Beta1 sets "beta1". The weight of the first moment against the new gradient. Adam, AdamW and
// Lion: in [0, 1), and 0.9 by default. AdamWScheduleFree: in [1e-6, 1], and 0.9 by default.
func Beta1(value float64) Hyperparameter {
	return Named("beta1", value)
}

// Beta2 sets "beta2". The decay of the second moment, or of Lion's only one. Adam, AdamW and
// AdamWScheduleFree: in [0, 1), and 0.999 by default. Lion: in [0, 1), and 0.99 by default.
func Beta2(value float64) Hyperparameter {
	return Named("beta2", value)
}

// Epsilon sets "epsilon". Added to the denominator. Adam, AdamW, RMSProp and AdamWScheduleFree:
// finite and above 0, and 1e-8 by default. Adagrad: finite and above 0, and 1e-10 by default.
func Epsilon(value float64) Hyperparameter {
	return Named("epsilon", value)
}

// AMSGrad sets "amsgrad". Divides by the largest second moment so far. Adam and AdamW: off by
// default.
func AMSGrad(on bool) Hyperparameter {
	return flag("amsgrad", on)
}

// Momentum sets "momentum". SGD and RMSProp: finite and at least 0, and 0 by default.
func Momentum(value float64) Hyperparameter {
	return Named("momentum", value)
}

// Dampening sets "dampening". The share of each gradient that the momentum leaves out. SGD:
// finite, and 0 by default.
func Dampening(value float64) Hyperparameter {
	return Named("dampening", value)
}

// Nesterov sets "nesterov". Looks ahead, which needs a momentum and no dampening. SGD: off by
// default.
func Nesterov(on bool) Hyperparameter {
	return flag("nesterov", on)
}

// Alpha sets "alpha". The decay of the mean square. RMSProp: in [0, 1), and 0.99 by default.
func Alpha(value float64) Hyperparameter {
	return Named("alpha", value)
}

// Centered sets "centered". Divides by the gradient's standard deviation. RMSProp: off by
// default.
func Centered(on bool) Hyperparameter {
	return flag("centered", on)
}

// LearningRateDecay sets "learning_rate_decay". Adagrad: finite and at least 0, and 0 by
// default.
func LearningRateDecay(value float64) Hyperparameter {
	return Named("learning_rate_decay", value)
}

// InitialAccumulatorValue sets "initial_accumulator_value". Adagrad: in [0, 1e38], and 0 by
// default.
func InitialAccumulatorValue(value float64) Hyperparameter {
	return Named("initial_accumulator_value", value)
}

// WarmupSteps sets "warmup_steps". The steps over which the rate rises from 0.
// AdamWScheduleFree: finite and at least 0, and 0 by default.
func WarmupSteps(value float64) Hyperparameter {
	return Named("warmup_steps", value)
}

// R sets "r". The power of the step count in the weights of Schedule-Free's average.
// AdamWScheduleFree: finite, and 0 by default.
func R(value float64) Hyperparameter {
	return Named("r", value)
}

// WeightLRPower sets "weight_lr_power". The power of the rate in the weights of Schedule-Free's
// average. AdamWScheduleFree: finite and at least 0, and 2 by default.
func WeightLRPower(value float64) Hyperparameter {
	return Named("weight_lr_power", value)
}

// rulesWith lists the rules that have an option, for the options that some rule lacks.
var rulesWith = map[string][]string{
	"beta1":                     {"Adam", "AdamW", "Lion", "AdamWScheduleFree"},
	"beta2":                     {"Adam", "AdamW", "Lion", "AdamWScheduleFree"},
	"epsilon":                   {"Adam", "AdamW", "RMSProp", "Adagrad", "AdamWScheduleFree"},
	"amsgrad":                   {"Adam", "AdamW"},
	"momentum":                  {"SGD", "RMSProp"},
	"dampening":                 {"SGD"},
	"nesterov":                  {"SGD"},
	"alpha":                     {"RMSProp"},
	"centered":                  {"RMSProp"},
	"learning_rate_decay":       {"Adagrad"},
	"initial_accumulator_value": {"Adagrad"},
	"warmup_steps":              {"AdamWScheduleFree"},
	"r":                         {"AdamWScheduleFree"},
	"weight_lr_power":           {"AdamWScheduleFree"},
}
