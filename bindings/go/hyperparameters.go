package rift

// #include "shim.h"
import "C"

import "math"

// A Hyperparameter is an [Option] that can also be given to a group, with [InGroup], and changed
// between steps, with [Optimizer.Set]. One that the rule does not have is refused, though a
// constructor lets it be 0 or false.
type Hyperparameter struct {
	name  string
	value float64
}

// LearningRate is at least 0. The default is 1e-3, or 1e-2 for RMSProp.
func LearningRate(rate float64) Hyperparameter { return Hyperparameter{"learning_rate", rate} }

// LearningRateScale is a group's rate over the optimizer's, a ratio that a schedule thus keeps.
func LearningRateScale(scale float64) Hyperparameter {
	return Hyperparameter{"learning_rate_scale", scale}
}

// WeightDecay is at least 0. The default is 0, or 0.01 for AdamW.
func WeightDecay(decay float64) Hyperparameter { return Hyperparameter{"weight_decay", decay} }

// MaximumGradientNorm clips all gradients together to this L2 norm. The default is 1 for Adam and
// AdamW, and [NoClipping] for the others.
func MaximumGradientNorm(norm float64) Hyperparameter {
	return Hyperparameter{"maximum_gradient_norm", norm}
}

// NoClipping is an infinite [MaximumGradientNorm].
func NoClipping() Hyperparameter { return MaximumGradientNorm(math.Inf(1)) }

// Maximize steps up the gradient instead of down.
func Maximize(on bool) Hyperparameter { return flag("maximize", on) }

// Beta1 is the decay of Adam's and AdamW's first moment, in [0, 1). The default is 0.9.
func Beta1(beta float64) Hyperparameter { return Hyperparameter{"beta1", beta} }

// Beta2 is the decay of Adam's and AdamW's second moment, in [0, 1). The default is 0.999.
func Beta2(beta float64) Hyperparameter { return Hyperparameter{"beta2", beta} }

// Epsilon is added to the denominator of Adam, AdamW and RMSProp. The default is 1e-8.
func Epsilon(epsilon float64) Hyperparameter { return Hyperparameter{"epsilon", epsilon} }

// AMSGrad makes Adam and AdamW divide by the largest second moment so far.
func AMSGrad(on bool) Hyperparameter { return flag("amsgrad", on) }

// Momentum is for SGD and RMSProp. The default is 0.
func Momentum(momentum float64) Hyperparameter { return Hyperparameter{"momentum", momentum} }

// Dampening is the share of each gradient that SGD's momentum leaves out. The default is 0.
func Dampening(share float64) Hyperparameter { return Hyperparameter{"dampening", share} }

// Nesterov makes SGD look ahead. It needs [Momentum] and no [Dampening].
func Nesterov(on bool) Hyperparameter { return flag("nesterov", on) }

// Alpha is the decay of RMSProp's mean square, in [0, 1). The default is 0.99.
func Alpha(alpha float64) Hyperparameter { return Hyperparameter{"alpha", alpha} }

// Centered makes RMSProp divide by the gradient's standard deviation.
func Centered(on bool) Hyperparameter { return flag("centered", on) }

func flag(name string, on bool) Hyperparameter {
	if on {
		return Hyperparameter{name, 1}
	}
	return Hyperparameter{name, 0}
}

func (h Hyperparameter) apply(s *settings) error {
	o := s.options
	numbers := map[string]*C.double{
		"learning_rate": &o.learning_rate, "weight_decay": &o.weight_decay,
		"maximum_gradient_norm": &o.maximum_gradient_norm, "epsilon": &o.epsilon,
		"beta1": &o.beta1, "beta2": &o.beta2, "alpha": &o.alpha,
		"momentum": &o.momentum, "dampening": &o.dampening,
	}
	flags := map[string]*C.int32_t{
		"maximize": &o.maximize, "amsgrad": &o.amsgrad,
		"nesterov": &o.nesterov, "centered": &o.centered,
	}
	switch {
	case numbers[h.name] != nil:
		*numbers[h.name] = C.double(h.value)
	case flags[h.name] != nil:
		*flags[h.name] = C.int32_t(h.value)
	default:
		return refuse("the option %q is not for a whole optimizer", h.name)
	}
	return nil
}

// Set changes a hyperparameter for all groups that do not have their own. It refuses a change that
// needs state which the optimizer was made without, such as a momentum that was 0.
func (o *Optimizer[T]) Set(h Hyperparameter) error {
	return o.use(func(n *native) error { return n.set(C.RT_ALL_GROUPS, h) })
}

// SetInGroup gives a group its own value of a hyperparameter.
func (o *Optimizer[T]) SetInGroup(group string, h Hyperparameter) error {
	return o.use(func(n *native) error {
		number, err := n.groups.find(group)
		if err != nil {
			return err
		}
		return n.set(number, h)
	})
}

// Get reads a hyperparameter by the name that errors use for it, which is its function's in snake
// case: "learning_rate", "beta1", "amsgrad". A flag is 0 or 1.
func (o *Optimizer[T]) Get(name string) (value float64, err error) {
	err = o.use(func(n *native) error { return n.get(C.RT_ALL_GROUPS, name, &value) })
	return value, err
}

// GetInGroup is [Optimizer.Get] for the value that holds in a group.
func (o *Optimizer[T]) GetInGroup(group, name string) (value float64, err error) {
	err = o.use(func(n *native) error {
		number, err := n.groups.find(group)
		if err != nil {
			return err
		}
		return n.get(number, name, &value)
	})
	return value, err
}

func (n *native) set(group C.int64_t, h Hyperparameter) error {
	var l loan
	defer l.Unpin()
	option, err := l.text("the option", h.name)
	if err != nil {
		return err
	}
	return check(C.go_adam_set_option(n.adam, group, option, C.double(h.value)))
}

func (n *native) get(group C.int64_t, name string, value *float64) error {
	var l loan
	defer l.Unpin()
	option, err := l.text("the option", name)
	if err != nil {
		return err
	}
	return check(C.go_adam_get_option(n.adam, group, option, (*C.double)(value)))
}
