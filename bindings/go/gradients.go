package rift

// #include "shim.h"
import "C"

import "sync"

// onGradients makes a call on a set of gradients.
func onGradients[T Float](gradients [][]T, call func(*C.rt_gradients) C.go_outcome) error {
	var l loan
	defer l.Unpin()
	set := &C.rt_gradients{
		struct_size: C.sizeof_rt_gradients,
		arrays:      lendAll(&l, gradients),
		count:       C.uint64_t(len(gradients)),
	}
	return run(l.elements, func() C.go_outcome { return call(set) })
}

// GlobalGradientNorm returns the L2 norm over all the gradients, which is not finite if one of
// their elements is not.
func GlobalGradientNorm[T Float](gradients [][]T) (float64, error) {
	var norm C.double
	err := onGradients(gradients, func(set *C.rt_gradients) C.go_outcome {
		return C.go_global_gradient_norm(set, &norm)
	})
	return float64(norm), err
}

// ClipGradientNorm scales the gradients so that their global norm is at most maximum, and returns
// the norm that they had. It refuses gradients that overlap or are not finite. A step clips for
// itself, at no cost: see [MaximumGradientNorm].
func ClipGradientNorm[T Float](gradients [][]T, maximum float64) (float64, error) {
	var norm C.double
	err := onGradients(gradients, func(set *C.rt_gradients) C.go_outcome {
		return C.go_clip_gradient_norm(set, C.double(maximum), &norm)
	})
	return float64(norm), err
}

// ClipGradientValue clamps every element to [-limit, limit]. It refuses gradients that overlap or
// are not finite.
func ClipGradientValue[T Float](gradients [][]T, limit float64) error {
	return onGradients(gradients, func(set *C.rt_gradients) C.go_outcome {
		return C.go_clip_gradient_value(set, C.double(limit))
	})
}

// An Accumulator takes the weighted mean of the gradients of micro-batches. Weighted by row count,
// that is the gradient of the whole batch. Goroutines may share one.
type Accumulator[T Float] struct {
	turn   sync.Mutex
	sizes  []int
	means  [][]T // nil for a parameter that has had no gradient
	weight float64
}

// NewAccumulator returns an accumulator for gradients of the parameters' lengths.
func NewAccumulator[T Float](parameters []Parameter[T]) *Accumulator[T] {
	a := &Accumulator[T]{means: make([][]T, len(parameters))}
	for _, p := range parameters {
		a.sizes = append(a.sizes, len(p.Value))
	}
	return a
}

var errNilAccumulator = refuse("the accumulator is nil")

// Add takes in one gradient per parameter, which is only read. A nil one counts as zeros. The
// weight is at least 0.
func (a *Accumulator[T]) Add(gradients [][]T, weight float64) error {
	if a == nil {
		return errNilAccumulator
	}
	a.turn.Lock()
	defer a.turn.Unlock()
	if len(gradients) != len(a.sizes) {
		return refuse("%d gradients were given for %d parameters", len(gradients), len(a.sizes))
	}
	means := make([][]T, len(a.means))
	for i, gradient := range gradients {
		if gradient != nil && len(gradient) != a.sizes[i] {
			return refuse("gradient %d has %d elements, not %d", i, len(gradient), a.sizes[i])
		}
		if means[i] = a.means[i]; means[i] == nil && gradient != nil {
			means[i] = make([]T, a.sizes[i])
		}
	}
	var l loan
	defer l.Unpin()
	table := lendAll(&l, gradients)
	err := onGradients(means, func(set *C.rt_gradients) C.go_outcome {
		return C.go_accumulate_gradients(set, table, C.double(weight), (*C.double)(&a.weight))
	})
	if err == nil && weight > 0 {
		a.means = means
	}
	return err
}

// Mean hands over the mean, ready for [Optimizer.StepWith], and starts afresh. It is nil for a
// parameter that was given no gradient, which the step then leaves alone.
func (a *Accumulator[T]) Mean() ([][]T, error) {
	if a == nil {
		return nil, errNilAccumulator
	}
	a.turn.Lock()
	defer a.turn.Unlock()
	if a.weight == 0 {
		return nil, refuse("nothing has been added since the last mean")
	}
	means := a.means
	a.means, a.weight = make([][]T, len(means)), 0
	return means, nil
}
