package rift

// #include "shim.h"
import "C"

import (
	"math"
	"unsafe"
)

// SpikeFactor is above 1, and 20 by default. With [NoClipping], a step whose norm is over this many
// times the reference of the [Guard] is scaled down to the reference. A group cannot have its own.
func SpikeFactor(factor float64) Hyperparameter { return Named("spike_factor", factor) }

// NoSpikeGuard is an infinite [SpikeFactor].
func NoSpikeGuard() Hyperparameter { return SpikeFactor(math.Inf(1)) }

// MaxConsecutiveSkips is how many steps in a row [SkipNonFinite] skips, at least 1 and 50 by
// default. The next bad one fails with [ErrNonFinite]. A group cannot have its own.
func MaxConsecutiveSkips(count int) Hyperparameter {
	return Named("max_consecutive_skips", float64(count))
}

// NoSkipLimit is an infinite [MaxConsecutiveSkips].
func NoSkipLimit() Hyperparameter { return Named("max_consecutive_skips", math.Inf(1)) }

// A Guard is what an optimizer remembers of spikes and skipped steps. It looks for spikes once it
// has measured 20 steps.
type Guard struct {
	Reference        float64 // the largest recent norm; fades by 0.999 a step, doubles after a spike
	MeasuredSteps    int     // with a norm above 0, since the reference started afresh
	SpikeCount       int
	ConsecutiveSkips int // since a step was last taken
}

// Guard returns the guard as it stands. Save it with the [State].
func (o *Optimizer[T]) Guard() (Guard, error) {
	g := &C.rt_guard{struct_size: C.sizeof_rt_guard}
	err := o.use(func(n *native) error { return check(C.go_adam_get_guard(n.adam, g)) })
	return Guard{
		float64(g.reference), int(g.measured_steps), int(g.spike_count), int(g.consecutive_skips),
	}, err
}

// SetGuard restores a guard. Call it after [Optimizer.LoadState], which starts the reference afresh.
// It refuses negative numbers, and a reference that is not finite, or 0 although steps were measured.
func (o *Optimizer[T]) SetGuard(guard Guard) error {
	g := &C.rt_guard{
		struct_size:       C.sizeof_rt_guard,
		reference:         C.double(guard.Reference),
		measured_steps:    C.int64_t(guard.MeasuredSteps),
		spike_count:       C.int64_t(guard.SpikeCount),
		consecutive_skips: C.int64_t(guard.ConsecutiveSkips),
	}
	return o.use(func(n *native) error { return check(C.go_adam_set_guard(n.adam, g)) })
}

// A GradientNorm is the L2 norm of one parameter's gradient, before clipping.
type GradientNorm struct {
	Name string
	Norm float64 // 0 for a nil gradient, not finite for a bad one, and NaN with ValidateNone
}

// GradientNorms returns what the latest step found, whether it was taken, was skipped or failed, in
// the order of the parameters.
func (o *Optimizer[T]) GradientNorms() (named []GradientNorm, err error) {
	err = o.use(func(n *native) error {
		norms := make([]C.double, len(n.names))
		if err := check(C.go_adam_gradient_norms(n.adam, &norms[0], C.uint64_t(len(norms)))); err != nil {
			return err
		}
		for i, name := range n.names {
			named = append(named, GradientNorm{name, float64(norms[i])})
		}
		return nil
	})
	return named, err
}

// ExplainSkip says why the latest skipped step was skipped, or is empty if none was.
func (o *Optimizer[T]) ExplainSkip() (text string, err error) {
	err = o.use(func(n *native) error {
		text, err = textOf(C.go_adam_explain_skip(n.adam))
		return err
	})
	return text, err
}

// ExplainGradientNorms says how many norms are not finite, and where the good ones end and the bad
// ones begin. List them in the order of the forward pass.
func ExplainGradientNorms(named []GradientNorm) (text string, err error) {
	if errABI != nil {
		return "", errABI
	}
	var l loan
	defer l.Unpin()
	names, norms := make([]*C.char, len(named)+1), make([]C.double, len(named)+1)
	for i, each := range named {
		if names[i], err = l.text("the name", each.Name); err != nil {
			return "", err
		}
		norms[i] = C.double(each.Norm)
	}
	return textOf(C.go_explain_gradient_norms(&names[0], &norms[0], C.uint64_t(len(named))))
}

// textOf takes the text that a shim returned in place of a message.
func textOf(outcome C.go_outcome) (string, error) {
	if err := check(outcome); err != nil {
		return "", err
	}
	if outcome.message == nil {
		return "", ErrOutOfMemory
	}
	defer C.free(unsafe.Pointer(outcome.message))
	return C.GoString(outcome.message), nil
}
