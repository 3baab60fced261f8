package rift_test

import (
	"math"
	"testing"

	"pyrift/rift"
)

func one(gradient float64) []rift.Parameter[float64] {
	return []rift.Parameter[float64]{{Name: "w", Value: []float64{1}, Gradient: []float64{gradient}}}
}

func TestEachConstructorHasItsRule(t *testing.T) {
	type constructor = func([]rift.Parameter[float64], ...rift.Option) (*rift.Optimizer[float64], error)
	for _, c := range []struct {
		construct constructor
		option    rift.Option
		want      float64
	}{
		{rift.NewAdam[float64], rift.WeightDecay(0.5), 0.9},
		{rift.NewAdamW[float64], rift.WeightDecay(0.5), 1.05},
		{rift.NewSGD[float64], rift.WeightDecay(0.5), 0.98},
		{rift.NewRMSProp[float64], rift.Alpha(0.75), 1.2},
		{rift.NewLion[float64], rift.WeightDecay(0.5), 1.05},
		{rift.NewAdagrad[float64], rift.InitialAccumulatorValue(0.16), 1.06},
	} {
		w := one(-0.3)
		o := must(c.construct(w, rift.LearningRate(0.1), c.option))
		must(o.Step())
		if got := w[0].Value[0]; math.Abs(got-c.want) > 1e-7 {
			t.Errorf("got %v, want %v", got, c.want)
		}
		succeed(o.Close())
	}
}

func TestRulesAndOptionsByName(t *testing.T) {
	for _, rule := range rift.Rules() {
		w := one(1)
		w[0].Shape = []int{1, 1}
		o := must(rift.New(rule, w, rift.Named("learning_rate", 0.5)))
		wantEqual(t, must(o.Get("learning_rate")), 0.5)
		succeed(o.Close())
	}
	wantRefusal(t, errorOf(rift.New("Eve", one(1))), "there is no rule 'Eve'")
	wantRefusal(t, errorOf(rift.New("Adam\x00", one(1))), "contains a NUL")
	wantRefusal(t, errorOf(rift.NewAdam(one(1), rift.Named("beta3", 0))), "has no option 'beta3'")
}

func TestTheLastValueCountsAndAnotherRulesOptionMayBeZero(t *testing.T) {
	o, _ := adamOver(t, 1, rift.Beta1(7), rift.Beta1(0), rift.Momentum(0), rift.LearningRateDecay(0))
	wantEqual(t, must(o.Get("beta1")), 0)
	wantRefusal(t, errorOf(rift.NewAdam(one(1), rift.LearningRateDecay(0.5))), "has no option")
}
