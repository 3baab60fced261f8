package rift

// #include "shim.h"
import "C"

// A Schedule gives the learning rate for a zero-based step, which may lie past its end. Phases may
// be empty. Counts must be at least 0, and rates finite and at least 0.
type Schedule interface {
	Rate(step int) (float64, error)
}

func rateFrom(call func(rate *C.double) C.go_outcome) (float64, error) {
	var rate C.double
	err := run(0, func() C.go_outcome { return call(&rate) })
	return float64(rate), err
}

// LinearWarmup rises from 0 to Peak and stays there.
type LinearWarmup struct {
	Peak        float64
	WarmupSteps int
}

// Rate implements [Schedule].
func (s LinearWarmup) Rate(step int) (float64, error) {
	return rateFrom(func(rate *C.double) C.go_outcome {
		return C.go_schedule_linear_warmup(C.int64_t(step), C.double(s.Peak),
			C.int64_t(s.WarmupSteps), rate)
	})
}

// WarmupCosine rises from 0 to Peak, then follows half a cosine that reaches Final at TotalSteps.
type WarmupCosine struct {
	Peak, Final             float64
	WarmupSteps, TotalSteps int
}

// Rate implements [Schedule].
func (s WarmupCosine) Rate(step int) (float64, error) {
	return rateFrom(func(rate *C.double) C.go_outcome {
		return C.go_schedule_warmup_cosine(C.int64_t(step), C.double(s.Peak),
			C.int64_t(s.WarmupSteps), C.int64_t(s.TotalSteps), C.double(s.Final), rate)
	})
}

// WarmupStableDecay rises from 0 to Peak, stays there, and over the last DecaySteps follows a line
// that reaches Final at TotalSteps.
type WarmupStableDecay struct {
	Peak, Final                         float64
	WarmupSteps, DecaySteps, TotalSteps int
}

// Rate implements [Schedule].
func (s WarmupStableDecay) Rate(step int) (float64, error) {
	return rateFrom(func(rate *C.double) C.go_outcome {
		return C.go_schedule_warmup_stable_decay(C.int64_t(step), C.double(s.Peak),
			C.int64_t(s.WarmupSteps), C.int64_t(s.DecaySteps), C.int64_t(s.TotalSteps),
			C.double(s.Final), rate)
	})
}

// OneCycle follows half a cosine from Peak/InitialDivisor up to Peak, over WarmupFraction of the
// steps, then another down to Peak/InitialDivisor/FinalDivisor. Start from [NewOneCycle].
type OneCycle struct {
	Peak                         float64
	TotalSteps                   int
	WarmupFraction               float64
	InitialDivisor, FinalDivisor float64 // at least 1
}

// NewOneCycle returns the cycle that torch's OneCycleLR makes by default.
func NewOneCycle(peak float64, totalSteps int) OneCycle {
	return OneCycle{peak, totalSteps, 0.3, 25, 1e4}
}

// Rate implements [Schedule].
func (s OneCycle) Rate(step int) (float64, error) {
	return rateFrom(func(rate *C.double) C.go_outcome {
		return C.go_schedule_one_cycle(C.int64_t(step), C.double(s.Peak), C.int64_t(s.TotalSteps),
			C.double(s.WarmupFraction), C.double(s.InitialDivisor), C.double(s.FinalDivisor), rate)
	})
}

// StepDecay is Initial * Factor^floor(step/Every).
type StepDecay struct {
	Initial float64
	Factor  float64 // in [0, 1]
	Every   int     // at least 1
}

// Rate implements [Schedule].
func (s StepDecay) Rate(step int) (float64, error) {
	return rateFrom(func(rate *C.double) C.go_outcome {
		return C.go_schedule_step_decay(C.int64_t(step), C.double(s.Initial), C.int64_t(s.Every),
			C.double(s.Factor), rate)
	})
}

// ExponentialDecay is [StepDecay] without the floor.
type ExponentialDecay struct {
	Initial float64
	Factor  float64 // in [0, 1]
	Every   int     // at least 1
}

// Rate implements [Schedule].
func (s ExponentialDecay) Rate(step int) (float64, error) {
	return rateFrom(func(rate *C.double) C.go_outcome {
		return C.go_schedule_exponential_decay(C.int64_t(step), C.double(s.Initial),
			C.int64_t(s.Every), C.double(s.Factor), rate)
	})
}
