// Code generated from librift by bindings/make_rules.py. DO NOT EDIT.

package rift

// Rules returns the names of the rules, for [New].
func Rules() []string {
	return []string{"Adam", "AdamW", "SGD", "RMSProp", "Lion", "Adagrad", "AdamWScheduleFree", "Muon", "Adafactor"}
}

// NewAdam is [New] for Adam, whose weight decay reaches its state. It starts with learning_rate
// 0.001, maximum_gradient_norm 1, beta1 0.9, beta2 0.999 and epsilon 1e-8, and its other
// options at 0 or off. Its state is made of exp_avg, exp_avg_sq, max_exp_avg_sq and ema, as the
// options need.
func NewAdam[T Element](parameters []Parameter[T], options ...Option) (*Optimizer[T], error) {
	return New("Adam", parameters, options...)
}

// NewAdamW is [New] for AdamW, whose weight decay acts on the values alone. It starts with
// learning_rate 0.001, weight_decay 0.01, maximum_gradient_norm 1, beta1 0.9, beta2 0.999 and
// epsilon 1e-8, and its other options at 0 or off. Its state is made of exp_avg, exp_avg_sq,
// max_exp_avg_sq and ema, as the options need.
func NewAdamW[T Element](parameters []Parameter[T], options ...Option) (*Optimizer[T], error) {
	return New("AdamW", parameters, options...)
}

// NewSGD is [New] for SGD, whose weight decay reaches its state. It starts with learning_rate
// 0.001, and its other options at 0 or off. Its state is made of momentum_buffer and ema, as
// the options need.
func NewSGD[T Element](parameters []Parameter[T], options ...Option) (*Optimizer[T], error) {
	return New("SGD", parameters, options...)
}

// NewRMSProp is [New] for RMSProp, whose weight decay reaches its state. It starts with
// learning_rate 0.01, alpha 0.99 and epsilon 1e-8, and its other options at 0 or off. Its state
// is made of square_avg, momentum_buffer, grad_avg and ema, as the options need.
func NewRMSProp[T Element](parameters []Parameter[T], options ...Option) (*Optimizer[T], error) {
	return New("RMSProp", parameters, options...)
}

// NewLion is [New] for Lion, whose weight decay acts on the values alone. It starts with
// learning_rate 0.0001, beta1 0.9 and beta2 0.99, and its other options at 0 or off. Its state
// is made of exp_avg and ema, as the options need.
func NewLion[T Element](parameters []Parameter[T], options ...Option) (*Optimizer[T], error) {
	return New("Lion", parameters, options...)
}

// NewAdagrad is [New] for Adagrad, whose weight decay reaches its state. It starts with
// learning_rate 0.01 and epsilon 1e-10, and its other options at 0 or off. Its state is made of
// sum and ema, as the options need.
func NewAdagrad[T Element](parameters []Parameter[T], options ...Option) (*Optimizer[T], error) {
	return New("Adagrad", parameters, options...)
}

// NewAdamWScheduleFree is [New] for AdamWScheduleFree, whose weight decay reaches its state. It
// starts with learning_rate 0.0025, beta1 0.9, beta2 0.999, epsilon 1e-8 and weight_lr_power 2,
// and its other options at 0 or off. Its state is made of exp_avg_sq, z_offset and ema, as the
// options need.
func NewAdamWScheduleFree[T Element](parameters []Parameter[T], options ...Option) (*Optimizer[T], error) {
	return New("AdamWScheduleFree", parameters, options...)
}

// NewMuon is [New] for Muon, whose weight decay acts on the values alone. It starts with
// learning_rate 0.001, weight_decay 0.1, momentum 0.95, nesterov on, epsilon 1e-7, iterations
// 5, coefficient_a 3.4445, coefficient_b -4.775 and coefficient_c 2.0315, and its other options
// at 0 or off. Its state is made of momentum_buffer and ema, as the options need.
func NewMuon[T Element](parameters []Parameter[T], options ...Option) (*Optimizer[T], error) {
	return New("Muon", parameters, options...)
}

// NewAdafactor is [New] for Adafactor, whose weight decay acts on the values alone. It starts
// with learning_rate 0.01, beta2_decay -0.8, epsilon2 0.001 and update_threshold 1, and its
// other options at 0 or off. Its state is made of variance, row_var, col_var and ema, as the
// options need.
func NewAdafactor[T Element](parameters []Parameter[T], options ...Option) (*Optimizer[T], error) {
	return New("Adafactor", parameters, options...)
}

// LearningRate sets "learning_rate". The size of a step; read from a group, it includes the
// group's scale. Adam, AdamW, SGD and Muon: finite and at least 0, and 0.001 by default.
// RMSProp, Adagrad and Adafactor: finite and at least 0, and 0.01 by default. Lion: finite and
// at least 0, and 0.0001 by default. AdamWScheduleFree: finite and at least 0, and 0.0025 by
// default. A group cannot have its own.
func LearningRate(value float64) Hyperparameter {
	return Named("learning_rate", value)
}

// LearningRateScale sets "learning_rate_scale". A group's rate over the optimizer's, a ratio
// that a schedule keeps. Every rule: finite and at least 0, and 1 by default. Only a group can
// be given it.
func LearningRateScale(value float64) Hyperparameter {
	return Named("learning_rate_scale", value)
}

// WeightDecay sets "weight_decay". Adam, SGD, RMSProp, Lion, Adagrad, AdamWScheduleFree and
// Adafactor: finite and at least 0, and 0 by default. AdamW: finite and at least 0, and 0.01 by
// default. Muon: finite and at least 0, and 0.1 by default.
func WeightDecay(value float64) Hyperparameter {
	return Named("weight_decay", value)
}

// Maximize sets "maximize". Steps up the gradient instead of down. Every rule: off by default.
func Maximize(on bool) Hyperparameter {
	return flag("maximize", on)
}

// MaximumGradientNorm sets "maximum_gradient_norm". The L2 norm to which all gradients together
// are clipped. Adam and AdamW: above 0, and 1 by default. SGD, RMSProp, Lion, Adagrad,
// AdamWScheduleFree, Muon and Adafactor: above 0, and off by default. A group cannot have its
// own.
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

// Epsilon sets "epsilon". Added to the denominator, or for Muon the least that it can be. Adam,
// AdamW, RMSProp and AdamWScheduleFree: finite and above 0, and 1e-8 by default. Adagrad:
// finite and above 0, and 1e-10 by default. Muon: finite and above 0, and 1e-7 by default.
func Epsilon(value float64) Hyperparameter {
	return Named("epsilon", value)
}

// AMSGrad sets "amsgrad". Divides by the largest second moment so far. Adam and AdamW: off by
// default.
func AMSGrad(on bool) Hyperparameter {
	return flag("amsgrad", on)
}

// Momentum sets "momentum". SGD and RMSProp: finite and at least 0, and 0 by default. Muon:
// finite and at least 0, and 0.95 by default.
func Momentum(value float64) Hyperparameter {
	return Named("momentum", value)
}

// Dampening sets "dampening". The share of each gradient that the momentum leaves out. SGD:
// finite, and 0 by default.
func Dampening(value float64) Hyperparameter {
	return Named("dampening", value)
}

// Nesterov sets "nesterov". Looks ahead, for which SGD needs a momentum and no dampening. SGD:
// off by default. Muon: on by default.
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

// MatchRMSAdamW sets "match_rms_adamw". Scales Muon's update to the usual size of AdamW's, so
// that its rate suits. Muon: off by default.
func MatchRMSAdamW(on bool) Hyperparameter {
	return flag("match_rms_adamw", on)
}

// Stacked sets "stacked". Takes the last two axes for a matrix, and the others for a stack of
// them. Muon: off by default.
func Stacked(on bool) Hyperparameter {
	return flag("stacked", on)
}

// OutputsLast sets "outputs_last". Takes a matrix's last axis for its rows, and not its first.
// Muon: off by default.
func OutputsLast(on bool) Hyperparameter {
	return flag("outputs_last", on)
}

// Iterations sets "iterations". The steps of the Newton-Schulz iteration. Muon: a whole number
// in [0, 99], and 5 by default.
func Iterations(value float64) Hyperparameter {
	return Named("iterations", value)
}

// PolarExpress sets "polar_express". Gives each of those steps its own coefficients, in place
// of the three. Muon: off by default.
func PolarExpress(on bool) Hyperparameter {
	return flag("polar_express", on)
}

// CoefficientA sets "coefficient_a". The coefficient of x in the iteration's polynomial. Muon:
// finite, and 3.4445 by default.
func CoefficientA(value float64) Hyperparameter {
	return Named("coefficient_a", value)
}

// CoefficientB sets "coefficient_b". The coefficient of the cube. Muon: finite, and -4.775 by
// default.
func CoefficientB(value float64) Hyperparameter {
	return Named("coefficient_b", value)
}

// CoefficientC sets "coefficient_c". The coefficient of the fifth power. Muon: finite, and
// 2.0315 by default.
func CoefficientC(value float64) Hyperparameter {
	return Named("coefficient_c", value)
}

// Beta2Decay sets "beta2_decay". The power of the step count that gives a new square's weight
// in the mean. Adafactor: finite and at most 0, and -0.8 by default.
func Beta2Decay(value float64) Hyperparameter {
	return Named("beta2_decay", value)
}

// Epsilon1 sets "epsilon1". The least that a denominator can be; when off, the value type's
// machine epsilon. Adafactor: at least 0, and off by default.
func Epsilon1(value float64) Hyperparameter {
	return Named("epsilon1", value)
}

// Epsilon2 sets "epsilon2". The least size that a tensor counts as having, since its step is
// relative to that. Adafactor: finite and at least 0, and 0.001 by default.
func Epsilon2(value float64) Hyperparameter {
	return Named("epsilon2", value)
}

// UpdateThreshold sets "update_threshold". The root mean square to which a tensor's direction
// is clipped. Adafactor: finite and at least 1, and 1 by default.
func UpdateThreshold(value float64) Hyperparameter {
	return Named("update_threshold", value)
}

// rulesWith lists the rules that have an option, for the options that some rule lacks.
var rulesWith = map[string][]string{
	"beta1":                     {"Adam", "AdamW", "Lion", "AdamWScheduleFree"},
	"beta2":                     {"Adam", "AdamW", "Lion", "AdamWScheduleFree"},
	"epsilon":                   {"Adam", "AdamW", "RMSProp", "Adagrad", "AdamWScheduleFree", "Muon"},
	"amsgrad":                   {"Adam", "AdamW"},
	"momentum":                  {"SGD", "RMSProp", "Muon"},
	"dampening":                 {"SGD"},
	"nesterov":                  {"SGD", "Muon"},
	"alpha":                     {"RMSProp"},
	"centered":                  {"RMSProp"},
	"learning_rate_decay":       {"Adagrad"},
	"initial_accumulator_value": {"Adagrad"},
	"warmup_steps":              {"AdamWScheduleFree"},
	"r":                         {"AdamWScheduleFree"},
	"weight_lr_power":           {"AdamWScheduleFree"},
	"match_rms_adamw":           {"Muon"},
	"stacked":                   {"Muon"},
	"outputs_last":              {"Muon"},
	"iterations":                {"Muon"},
	"polar_express":             {"Muon"},
	"coefficient_a":             {"Muon"},
	"coefficient_b":             {"Muon"},
	"coefficient_c":             {"Muon"},
	"beta2_decay":               {"Adafactor"},
	"epsilon1":                  {"Adafactor"},
	"epsilon2":                  {"Adafactor"},
	"update_threshold":          {"Adafactor"},
}
