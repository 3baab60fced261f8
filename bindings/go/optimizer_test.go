package rift_test

import (
	"math"
	"slices"
	"testing"

	"pyrift/rift"
)

func TestConstructionRefusesBadParameters(t *testing.T) {
	x, y := make([]float32, 4), make([]float32, 4)
	for text, parameters := range map[string][]parameter{
		"at least one":               nil,
		`"a\x00b" contains a NUL`:    {{Value: x}, {Name: "a\x00b", Value: y}},
		"named 'w'":                  {{Name: "w", Value: x}, {Name: "w", Value: y}},
		"'0' has 3 elements, not 4":  {{Value: x, Gradient: y[:3]}},
		"'0' has 0 elements, not 4":  {{Value: x, Gradient: y[:0]}},
		"'0' has 4 elements, not 0":  {{Gradient: y}},
		"'0' and the value of '1' s": {{Value: x[:3]}, {Value: x[2:]}},
		"share memory":               {{Value: x, Gradient: x}},
	} {
		wantRefusal(t, errorOf(rift.NewAdam(parameters)), text)
	}
	wantError(t, errorOf(rift.NewAdam([]parameter{{Value: []float32{0, nan}}})),
		rift.ErrNonFinite, "element 1 of the value of '0' is nan")
}

func TestConstructionRefusesBadOptions(t *testing.T) {
	for text, option := range map[string]rift.Option{
		"option 0 is nil":          nil,
		"no option ''":             rift.Hyperparameter{},
		"has no option ''":         rift.InGroup("", rift.Hyperparameter{}),
		"learning_rate is -1":      rift.LearningRate(-1),
		"beta1 is nan":             rift.Beta1(math.NaN()),
		"has no option 'momentum'": rift.Momentum(0.9),
		"learning_rate_scale":      rift.LearningRateScale(2),
		"no learning_rate of its":  rift.InGroup("", rift.LearningRate(1)),
		`in the group "typo"`:      rift.InGroup("typo", rift.WeightDecay(0)),
		"page size is -1":          rift.PagedState(-1),
		"choice of validation":     rift.Validate(-1),
		"maximum_gradient_norm":    rift.Validate(rift.ValidateNone),
		"state_precision":          rift.StatePrecision(9),
		"contains a NUL":           rift.SpillState("a\x00"),
		"absent":                   rift.SpillState(t.TempDir() + "/absent"),
	} {
		wantRefusal(t, errorOf(rift.NewAdam([]parameter{{Value: []float32{1}}}, option)), text)
	}
}

func TestEmptyParameters(t *testing.T) {
	x := []float32{1}
	o := must(rift.NewSGD([]parameter{
		{}, rift.NewParameter("empty", x[1:]), rift.NewParameter[float32]("nil", nil),
		{Value: x, Gradient: []float32{2}},
	}, rift.LearningRate(0.25), rift.Momentum(0.5)))
	defer o.Close()
	wantEqual(t, must(o.Step()), rift.StepStats{Step: 1, GradientNorm: 2, ClipScale: 1})
	wantEqual(t, x, []float32{0.5})
	succeed(o.LoadState(must(o.State())))
}

func TestAFailedStepChangesNothing(t *testing.T) {
	for bad, kind := range map[float32]error{nan: rift.ErrNonFinite, 1e30: rift.ErrOverflow} {
		o, w := adamOver(t, 5, rift.NoClipping())
		train(o, w, 0, 2)
		value, state := slices.Clone(w.Value), must(o.State())
		w.Gradient[0], w.Gradient[3] = 1, bad
		wantError(t, errorOf(o.Step()), kind, "element 3")
		wantEqual(t, w.Value, value)
		wantEqual(t, w.Gradient[0], 1)
		wantEqual(t, must(o.State()), state)
		succeed(o.ZeroGradients())
		wantEqual(t, must(o.Step()).Step, 3)
	}
}

func TestSkipNonFinite(t *testing.T) {
	o, w := adamOver(t, 5, rift.SkipNonFinite(), rift.PagedState(2))
	w.Gradient[1] = nan
	wantEqual(t, must(o.Step()).Skipped, true)
	wantEqual(t, w, rift.NewParameter("w", random(0, 5)))
	train(o, w, 0, 2)
	wantEqual(t, must(o.Summary()), rift.Summary{Steps: 2, SkippedSteps: 1, StatePages: 3, StateBytes: 40})
}

func TestValidation(t *testing.T) {
	step := func(v rift.Validation, value, gradient float32) error {
		o, w := adamOver(t, 1, rift.Validate(v), rift.NoClipping())
		w.Value[0], w.Gradient[0] = value, gradient
		return errorOf(o.Step())
	}
	wantError(t, step(rift.ValidateAll, nan, 0), rift.ErrNonFinite, "value")
	succeed(step(rift.ValidateGradients, nan, 0))
	wantError(t, step(rift.ValidateGradients, 0, nan), rift.ErrNonFinite, "gradient")
	succeed(step(rift.ValidateNone, 0, nan))
}

func TestStepRefusesBadArguments(t *testing.T) {
	o, w := adamOver(t, 3)
	wantRefusal(t, errorOf(o.StepScaled(0)), "gradient_scale")
	for text, gradients := range map[string][][]float32{
		"0 arrays":          nil,
		"2 arrays":          {w.Gradient, nil},
		"0 elements, not 3": {{}},
		"2 elements, not 3": {w.Gradient[:2]},
		"share memory":      {w.Value},
	} {
		wantRefusal(t, errorOf(o.StepWith(gradients, 1)), text)
	}
	wantEqual(t, must(o.Summary()).Steps, 0)
}

func TestRebind(t *testing.T) {
	o, w := adamOver(t, 2)
	value, gradient := []float32{0, 0}, []float32{0, 0.5}
	succeed(o.Rebind([][]float32{value}, [][]float32{gradient}))
	wantRefusal(t, o.Rebind(nil, nil), "0 arrays")
	wantRefusal(t, o.Rebind([][]float32{w.Value}, nil), "1 values and 0 gradients")
	wantRefusal(t, o.Rebind([][]float32{nil}, [][]float32{nil}), "null")
	wantRefusal(t, o.Rebind([][]float32{w.Value[:1]}, [][]float32{nil}), "1 elements, not 2")
	wantEqual(t, must(o.Step()).GradientNorm, 0.5)
	wantEqual(t, gradient, []float32{0, 0})
	wantEqual(t, value[1] < 0, true)
	wantEqual(t, w.Value, random(0, 2))
}

func TestChangingHyperparameters(t *testing.T) {
	w, b := []float32{0}, []float32{0}
	o := must(rift.NewSGD([]parameter{{Value: b, Group: "biases"}, {Value: w}}))
	defer o.Close()
	succeed(o.Set(rift.LearningRate(0.5)))
	succeed(o.SetInGroup("biases", rift.LearningRateScale(4)))
	wantRefusal(t, o.Set(rift.LearningRate(-1)), "learning_rate is -1")
	wantRefusal(t, o.Set(rift.Momentum(0.9)), "momentum_buffer")
	wantRefusal(t, o.SetInGroup("typo", rift.WeightDecay(0)), "typo")
	wantRefusal(t, errorOf(o.GetInGroup("typo", "momentum")), "typo")
	wantRefusal(t, errorOf(o.Get("beta1")), "no option 'beta1'")
	wantRefusal(t, errorOf(o.Get("momentum\x00")), "NUL")
	wantEqual(t, must(o.Get("learning_rate")), 0.5)
	wantEqual(t, must(o.GetInGroup("biases", "learning_rate")), 2)
	must(o.StepWith([][]float32{{1}, {1}}, 1))
	wantEqual(t, [][]float32{w, b}, [][]float32{{-0.5}, {-2}})
}

func TestStepAllocatesNothing(t *testing.T) {
	for _, size := range []int{10, large} {
		o, _ := adamOver(t, size)
		wantEqual(t, testing.AllocsPerRun(20, func() { must(o.Step()) }), 0)
	}
}
