package rift

// #include "shim.h"
import "C"

import (
	"math"
	"slices"
)

// A Hyperparameter is an [Option] that can also be given to a group, with [InGroup], and changed
// between steps, with [Optimizer.Set]. One that the rule does not have is refused, though a
// constructor lets it be 0 or false.
type Hyperparameter struct {
	name  string
	value float64
}

// Named gives a hyperparameter by the name that errors use for it, as one from a configuration file
// would be. Each also has a function of its own, such as [LearningRate]. A flag is 0 or 1.
func Named(name string, value float64) Hyperparameter { return Hyperparameter{name, value} }

// NoClipping is an infinite [MaximumGradientNorm].
func NoClipping() Hyperparameter { return MaximumGradientNorm(math.Inf(1)) }

func flag(name string, on bool) Hyperparameter {
	if on {
		return Hyperparameter{name, 1}
	}
	return Hyperparameter{name, 0}
}

func (h Hyperparameter) apply(s *settings) error {
	if rules, isOfSome := rulesWith[h.name]; isOfSome && h.value == 0 && !slices.Contains(rules, s.rule) {
		return nil
	}
	return s.override(C.RT_ALL_GROUPS, h)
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
