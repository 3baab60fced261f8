package rift_test

import (
	"math"
	"strings"
	"sync"
	"testing"

	"pyrift/rift"
)

func afterTwentySteps(t *testing.T, options ...rift.Option) (*optimizer, parameter) {
	o, w := adamOver(t, 1, append(options, rift.NoClipping())...)
	for range 20 {
		must(o.StepWith([][]float32{{1}}, 1))
	}
	return o, w
}

func TestTheSpikeFactorDecides(t *testing.T) {
	for option, scale := range map[rift.Hyperparameter]float64{
		rift.Beta1(0.9): 1.0 / 32, rift.SpikeFactor(64): 1, rift.NoSpikeGuard(): 1,
	} {
		o, _ := afterTwentySteps(t, option)
		wantEqual(t, must(o.StepWith([][]float32{{32}}, 1)),
			rift.StepStats{Step: 21, GradientNorm: 32, ClipScale: scale, IsSpike: scale < 1})
	}
	wantRefusal(t, errorOf(rift.NewSGD(one(1), rift.SpikeFactor(0))), "spike_factor is 0")
	wantRefusal(t, errorOf(rift.NewSGD(one(1), rift.InGroup("", rift.SpikeFactor(2)))), "all groups")
}

func TestARunResumesWithItsGuard(t *testing.T) {
	first, w := afterTwentySteps(t)
	second, resumed := adamOver(t, 1, rift.NoClipping())
	copy(resumed.Value, w.Value)
	succeed(second.LoadState(must(first.State())))
	succeed(second.SetGuard(must(first.Guard())))
	must(first.StepWith([][]float32{{1e30}}, 1))
	must(second.StepWith([][]float32{{1e30}}, 1))
	wantEqual(t, resumed.Value, w.Value)
	wantRefusal(t, second.SetGuard(rift.Guard{SpikeCount: -1}), "spike_count")
	wantEqual(t, must(second.Guard()), rift.Guard{Reference: 2, MeasuredSteps: 21, SpikeCount: 1})
}

func TestSkipsAreExplainedAndLimited(t *testing.T) {
	parameters := []parameter{{Value: []float32{0}}, {Value: []float32{0}}, {Name: "c", Value: []float32{0}}}
	o := must(rift.NewAdam(parameters, rift.SkipNonFinite(), rift.MaxConsecutiveSkips(1)))
	defer o.Close()
	wantEqual(t, must(o.ExplainSkip()), "")
	bad := [][]float32{{nan}, {nan}, {-2}}
	wantEqual(t, must(o.StepWith(bad, 1)).Skipped, true)
	norms := must(o.GradientNorms())
	wantEqual(t, math.IsNaN(norms[0].Norm), true)
	wantEqual(t, norms[2], rift.GradientNorm{Name: "c", Norm: 2})
	text := must(rift.ExplainGradientNorms(norms))
	wantEqual(t, strings.HasSuffix(text, "end at 'c' and the bad ones begin at '1'"), true)
	wantEqual(t, must(o.ExplainSkip()), "step 1: "+text)

	wantError(t, errorOf(o.StepWith(bad, 1)), rift.ErrNonFinite, "max_consecutive_skips is 1")
	succeed(o.Set(rift.NoSkipLimit()))
	must(o.StepWith(bad, 1))
	wantEqual(t, must(o.Guard()).ConsecutiveSkips, 2)

	wantRefusal(t, errorOf(rift.NewSGD(one(1), rift.MaxConsecutiveSkips(0))), "at least 1")
	wantRefusal(t, errorOf(rift.ExplainGradientNorms([]rift.GradientNorm{{Name: "\x00"}})), "NUL")
	wantEqual(t, must(rift.ExplainGradientNorms(nil)), "every gradient is finite")
}

func TestOptimizersStepTogetherOrNotAtAll(t *testing.T) {
	options := []rift.Option{rift.LearningRate(1), rift.MaximumGradientNorm(5)}
	w, b := rift.NewParameter("w", []float32{0}), rift.NewParameter("b", []float64{0})
	first := must(rift.NewSGD([]parameter{w}, options...))
	defer first.Close()
	second := must(rift.NewSGD([]rift.Parameter[float64]{b}, options...))

	w.Gradient[0], b.Gradient[0] = 6, math.NaN()
	wantError(t, errorOf(rift.StepTogether(first, second)), rift.ErrNonFinite, "gradient of 'b'")
	b.Gradient[0] = 8
	wantEqual(t, must(rift.StepTogether(first, second)).GradientNorm, 10)
	wantEqual(t, []float64{float64(w.Value[0]), b.Value[0], b.Gradient[0]}, []float64{-3, -4, 0})
	b.Gradient[0] = 4
	must(rift.StepTogetherScaled(0.25, first, second))
	must(rift.StepTogetherWith([][]float32{nil, {4}}, 0.5, first, second))
	wantEqual(t, []float64{float64(w.Value[0]), b.Value[0]}, []float64{-3, -7})

	wantRefusal(t, errorOf(rift.StepTogether()), "0 optimizers")
	wantRefusal(t, errorOf(rift.StepTogether(first, second, first)), "twice")
	wantRefusal(t, errorOf(rift.StepTogetherWith[float32](nil, 1, first)), "0 gradients")
	succeed(second.Close())
	for _, closed := range []rift.AnyOptimizer{second, nil, (*optimizer)(nil), new(optimizer)} {
		wantError(t, errorOf(rift.StepTogether(first, closed)), rift.ErrClosed, "")
	}
}

func TestGoroutinesMayListOptimizersInAnyOrder(t *testing.T) {
	a, _ := adamOver(t, 1)
	b, _ := adamOver(t, 1)
	var running sync.WaitGroup
	for _, pair := range [][]rift.AnyOptimizer{{a, b}, {b, a}} {
		running.Add(1)
		go func() {
			defer running.Done()
			for range 500 {
				must(rift.StepTogether(pair...))
			}
		}()
	}
	running.Wait()
	wantEqual(t, must(b.Summary()).Steps, 1000)
}
