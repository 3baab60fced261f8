package rift

// #include "shim.h"
import "C"

// StepStats is what a step reports.
type StepStats struct {
	Step         int     // successful steps so far
	GradientNorm float64 // before clipping; not finite after a bad gradient or if not measured
	ClipScale    float64 // exactly 1 unless the gradients were clipped, or were a spike
	Skipped      bool    // see [SkipNonFinite]
	IsSpike      bool    // see [SpikeFactor]
}

// Step clips the parameters' gradients by their global norm, updates state and values, and zeroes
// the gradients. It allocates nothing.
//
// A step that fails, with [ErrNonFinite] or [ErrOverflow], leaves values, gradients, state and
// counters bit for bit as they were. Call [Optimizer.ZeroGradients] to drop the bad batch.
func (o *Optimizer[T]) Step() (StepStats, error) { return o.StepScaled(1) }

// StepScaled is [Optimizer.Step] with every gradient first multiplied by scale, at no cost.
func (o *Optimizer[T]) StepScaled(scale float64) (stats StepStats, err error) {
	err = o.use(func(n *native) error {
		n.scale = C.double(scale)
		stats, err = takeStep(n.size, &n.stats, n.step)
		return n.multiplier.explain(err)
	})
	return stats, err
}

// StepWith is [Optimizer.StepScaled] with one gradient per parameter, in their order, which is only
// read. A nil one leaves its parameter alone. The parameters' own gradients play no part.
func (o *Optimizer[T]) StepWith(gradients [][]T, scale float64) (stats StepStats, err error) {
	var l loan
	defer l.Unpin()
	table, count := lendAll(&l, gradients), C.uint64_t(len(gradients))
	err = o.use(func(n *native) error {
		stats, err = takeStep(n.size, &n.stats, func() C.go_outcome {
			return C.go_adam_step_with(n.adam, table, count, C.double(scale), &n.stats)
		})
		return n.multiplier.explain(err)
	})
	return stats, err
}

// takeStep makes a call that steps so many values and fills in stats.
func takeStep(size int, stats *C.rt_step_stats, call func() C.go_outcome) (StepStats, error) {
	if err := run(2*size, call); err != nil { // values and gradients
		return StepStats{}, err
	}
	return StepStats{
		Step:         int(stats.step),
		GradientNorm: float64(stats.gradient_norm),
		ClipScale:    float64(stats.clip_scale),
		Skipped:      stats.skipped != 0,
		IsSpike:      stats.is_spike != 0,
	}, nil
}

// ZeroGradients zeroes the parameters' gradients.
func (o *Optimizer[T]) ZeroGradients() error {
	return o.use(func(n *native) error {
		return run(n.size, func() C.go_outcome { return C.go_adam_zero_gradients(n.adam) })
	})
}
