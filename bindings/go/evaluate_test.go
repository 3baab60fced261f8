package rift_test

import (
	"math"
	"testing"

	"pyrift/rift"
)

func TestTheValuesComeBackAfterAPanicAmidTheAverage(t *testing.T) {
	w := one(0)
	o := must(rift.NewSGD(w, rift.LearningRate(1), rift.EMADecay(0.75)))
	defer o.Close()
	for range 2 {
		must(o.StepWith([][]float64{{-4}}, 1))
	}
	defer func() {
		wantEqual(t, recover(), any("in evaluation"))
		wantEqual(t, w[0].Value[0], 9)
		must(o.Step())
	}()
	succeed(o.WithAverage(func() error {
		wantRefusal(t, o.WithAverage(nil), "swapped")
		wantRefusal(t, errorOf(o.Step()), "swapped")
		wantRefusal(t, errorOf(o.State()), "swapped")
		wantEqual(t, w[0].Value[0], 6)
		panic("in evaluation")
	}))
}

func TestScheduleFreeResumesInTheModeThatWasSaved(t *testing.T) {
	w := one(0)
	wantNear := func(want float64) {
		t.Helper()
		if got := w[0].Value[0]; math.Abs(got-want) > 1e-8 {
			t.Errorf("got %v, want %v", got, want)
		}
	}
	o := must(rift.NewAdamWScheduleFree(w, rift.LearningRate(0.1)))
	for range 2 {
		must(o.StepWith([][]float64{{1}}, 1))
	}
	succeed(o.Eval())
	wantNear(0.85)
	state := must(o.State())
	succeed(o.Close())

	resumed := must(rift.NewAdamWScheduleFree(w, rift.LearningRate(0.1)))
	defer resumed.Close()
	succeed(resumed.LoadState(state))
	wantEqual(t, must(resumed.Training()), false)
	wantRefusal(t, errorOf(resumed.Step()), "eval mode")
	succeed(resumed.Train())
	wantNear(0.845)
}
