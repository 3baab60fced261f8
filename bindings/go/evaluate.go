package rift

// #include "shim.h"
import "C"

import "errors"

// WithAverage calls f while the values hold the average that an [EMADecay] keeps. It then puts them
// back bit for bit, even if f panics. Meanwhile the optimizer refuses to step, to change its mode,
// and to give or load its state. If f closes the optimizer, the average stays in the values.
func (o *Optimizer[T]) WithAverage(f func() error) (err error) {
	swapIn := func(adam *C.rt_adam) C.go_outcome { return C.go_adam_swap_in_average(adam) }
	swapOut := func(adam *C.rt_adam) C.go_outcome { return C.go_adam_swap_out_average(adam) }
	if err := o.writeValues(swapIn); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, o.writeValues(swapOut)) }()
	return f()
}

// Eval moves the values of [NewAdamWScheduleFree] to the better model, and makes a step fail until
// [Optimizer.Train]. It does nothing under another rule. The mode is a part of the [State], so save
// the values in the same one.
func (o *Optimizer[T]) Eval() error { return o.setMode(C.RT_MODE_EVAL) }

// Train undoes [Optimizer.Eval]. A new optimizer is in train mode.
func (o *Optimizer[T]) Train() error { return o.setMode(C.RT_MODE_TRAIN) }

// Training reports whether the optimizer is in train mode.
func (o *Optimizer[T]) Training() (bool, error) {
	var mode C.rt_mode
	err := o.use(func(n *native) error { return check(C.go_adam_mode(n.adam, &mode)) })
	return err == nil && mode == C.RT_MODE_TRAIN, err
}

func (o *Optimizer[T]) setMode(mode C.rt_mode) error {
	return o.writeValues(func(adam *C.rt_adam) C.go_outcome { return C.go_adam_set_mode(adam, mode) })
}

func (o *Optimizer[T]) writeValues(call func(*C.rt_adam) C.go_outcome) error {
	return o.use(func(n *native) error {
		return run(n.size, func() C.go_outcome { return call(n.adam) })
	})
}
