package rift

// #include "shim.h"
import "C"

import (
	"cmp"
	"runtime"
	"slices"
	"unsafe"
)

// An AnyOptimizer is an [Optimizer] of any element type.
type AnyOptimizer interface{ sharedHandle() *handle }

func (o *Optimizer[T]) sharedHandle() *handle {
	if o == nil {
		return nil
	}
	return o.handle
}

// StepTogether is one [Optimizer.Step] of several optimizers, with one norm and one verdict: all are
// stepped, or none is. The stats count the first one's steps.
//
// It refuses optimizers that share memory, or that differ in [MaximumGradientNorm], [SpikeFactor],
// [MaxConsecutiveSkips], [SkipNonFinite] or [Validate].
func StepTogether(optimizers ...AnyOptimizer) (StepStats, error) {
	return StepTogetherScaled(1, optimizers...)
}

// StepTogetherScaled is [StepTogether] with every gradient first multiplied by scale.
func StepTogetherScaled(scale float64, optimizers ...AnyOptimizer) (StepStats, error) {
	return stepTogether(optimizers, nil, 0, scale)
}

// StepTogetherWith is [StepTogetherScaled] with gradients as for [Optimizer.StepWith]: the first
// optimizer's, then the second's, and so on.
func StepTogetherWith[T Element](
	gradients [][]T, scale float64, optimizers ...AnyOptimizer,
) (StepStats, error) {
	var l loan
	defer l.Unpin()
	return stepTogether(optimizers, lendAll(&l, gradients), len(gradients), scale)
}

func stepTogether(
	optimizers []AnyOptimizer, gradients *C.rt_array, gradientCount int, scale float64,
) (StepStats, error) {
	defer runtime.KeepAlive(optimizers)
	var natives []*native
	for _, o := range optimizers {
		if o == nil || o.sharedHandle() == nil {
			return StepStats{}, ErrClosed
		}
		natives = append(natives, o.sharedHandle().native)
	}
	// Turns are taken in one order everywhere, so that two calls cannot wait for each other. Each is
	// taken once: librift refuses an optimizer that is listed twice.
	for _, n := range slices.Compact(slices.SortedFunc(slices.Values(natives), byAddress)) {
		n.turn.Lock()
		defer n.turn.Unlock()
	}
	handles, size := make([]*C.rt_adam, len(natives)+1), 0
	for i, n := range natives {
		if n.adam == nil {
			return StepStats{}, ErrClosed
		}
		handles[i], size = n.adam, size+n.size
	}
	stats := &C.rt_step_stats{struct_size: C.sizeof_rt_step_stats}
	taken, err := takeStep(size, stats, func() C.go_outcome {
		return C.go_adam_step_together(&handles[0], C.uint64_t(len(natives)), gradients,
			C.uint64_t(gradientCount), C.double(scale), stats)
	})
	for _, n := range natives {
		err = n.multiplier.explain(err)
	}
	return taken, err
}

func byAddress(a, b *native) int {
	return cmp.Compare(uintptr(unsafe.Pointer(a)), uintptr(unsafe.Pointer(b)))
}
