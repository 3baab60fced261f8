package rift_test

import (
	"math"
	"testing"

	"pyrift/rift"
)

func TestLossesRefuseWrongLengths(t *testing.T) {
	const rows, columns = 2, 2
	classes, similar := make([]int, rows), make([]bool, rows)
	type slices = [][]float32
	for name, loss := range map[string]struct {
		count    int // of its slices, which all have rows*columns elements
		optional int // how many of the first may be nil
		call     func(s slices) error
	}{
		"CrossEntropy":       {2, 1, func(s slices) error { return errorOf(rift.CrossEntropy(s[0], s[1], classes, columns)) }},
		"SoftCrossEntropy":   {3, 1, func(s slices) error { return errorOf(rift.SoftCrossEntropy(s[0], s[1], s[2], columns)) }},
		"BinaryCrossEntropy": {3, 1, func(s slices) error { return errorOf(rift.BinaryCrossEntropy(s[0], s[1], s[2])) }},
		"MSE":                {4, 1, func(s slices) error { return errorOf(rift.MSE(s[0], s[1], s[2], rift.Terms(s[3]))) }},
		"MAE":                {4, 1, func(s slices) error { return errorOf(rift.MAE(s[0], s[1], s[2], rift.TermUpstreams(s[3]))) }},
		"Huber":              {3, 1, func(s slices) error { return errorOf(rift.Huber(s[0], s[1], s[2], 1)) }},
		"InfoNCE":            {2, 1, func(s slices) error { return errorOf(rift.InfoNCE(s[0], s[1], columns, 1)) }},
		"Contrastive": {4, 0, func(s slices) error {
			return errorOf(rift.Contrastive(s[0], s[1], s[2], s[3], similar, columns, 1))
		}},
		"GaussianKL":             {4, 0, func(s slices) error { return errorOf(rift.GaussianKL(s[0], s[1], s[2], s[3], columns)) }},
		"Reparameterize":         {4, 0, func(s slices) error { return rift.Reparameterize(s[0], s[1], s[2], s[3]) }},
		"ReparameterizeBackward": {5, 0, func(s slices) error { return rift.ReparameterizeBackward(s[0], s[1], s[2], s[3], s[4]) }},
		"NormalizeRows":          {2, 0, func(s slices) error { return rift.NormalizeRows(s[0], s[1], columns) }},
		"NormalizeRowsBackward":  {3, 0, func(s slices) error { return rift.NormalizeRowsBackward(s[0], s[1], s[2], columns) }},
	} {
		t.Run(name, func(t *testing.T) {
			s := make(slices, loss.count)
			for i := range s {
				s[i] = random(i, rows*columns)
			}
			succeed(loss.call(s))
			for i, right := range s {
				for _, s[i] = range (slices{nil, {}, random(0, 2), random(0, 3), random(0, 6)}) {
					if s[i] != nil || i >= loss.optional {
						wantRefusal(t, loss.call(s), "")
					}
				}
				s[i] = right
			}
		})
	}
}

func TestLossesRefuseBadArguments(t *testing.T) {
	x := random(0, 4)
	crossEntropy := func(targets []int, classes int, options ...rift.LossOption) error {
		return errorOf(rift.CrossEntropy(nil, x, targets, classes, options...))
	}
	for _, classes := range []int{0, -2, 3, 1 << 32, math.MaxInt, math.MinInt} {
		wantRefusal(t, crossEntropy([]int{0, 1}, classes), "cannot make rows")
	}
	wantRefusal(t, crossEntropy(nil, 2), "targets has 0 elements, not 2")
	wantRefusal(t, crossEntropy([]int{0, 2}, 2), "element 1 of targets is 2")
	wantRefusal(t, crossEntropy([]int{0, 1}, 2, rift.ClassWeights([]float32{1})), "class_weights has 1")
	wantRefusal(t, crossEntropy([]int{0, 1}, 2, rift.ClassWeights([]float64{1, 1})), "both be float64")
	wantRefusal(t, errorOf(rift.MSE(nil, x, x, rift.LabelSmoothing(0.1))), "MSE has no option LabelSmoothing")
	wantRefusal(t, errorOf(rift.MSE(x[1:], x[:3], x[:3])), "share memory")
	wantRefusal(t, errorOf(rift.Huber(nil, x, x, -1)), "delta is -1")
	wantRefusal(t, errorOf(rift.BinaryCrossEntropy(nil, x, x, rift.PositiveWeights([]float32{}))), "repeat")
	wantRefusal(t, errorOf(rift.Contrastive(nil, nil, x, x, nil, 2, 1)), "similar has 0 elements")
	wantRefusal(t, errorOf(rift.InfoNCE[float32](nil, nil, math.MaxInt, 1)), "square")
	wantEqual(t, x, random(0, 4))
}

func TestLossesOfNothing(t *testing.T) {
	for _, none := range [][]float64{nil, {}} {
		wantEqual(t, must(rift.MSE(none, none, none, rift.LossOption{})), 0)
		wantEqual(t, must(rift.CrossEntropy(none, none, nil, math.MaxInt)), 0)
		wantEqual(t, must(rift.GaussianKL(none, none, none, none, math.MaxInt)), 0)
		wantEqual(t, must(rift.InfoNCE(none, none, 0, 1)), 0)
	}
	wantEqual(t, must(rift.CrossEntropy(nil, []float64{1, 2}, []int{-100}, 2)), 0)
}

func TestClippingRefuses(t *testing.T) {
	x := []float32{3, 4}
	wantEqual(t, must(rift.GlobalGradientNorm[float32](nil)), 0)
	wantEqual(t, must(rift.GlobalGradientNorm([][]float32{nil, x, {}})), 5)
	wantRefusal(t, errorOf(rift.ClipGradientNorm([][]float32{x, x}, 1)), "share memory")
	wantRefusal(t, errorOf(rift.ClipGradientNorm([][]float32{x}, 0)), "maximum is 0")
	wantError(t, rift.ClipGradientValue([][]float32{x, {nan}}, 1), rift.ErrNonFinite, "gradient 1")
	wantEqual(t, x, []float32{3, 4})
}

func TestAccumulator(t *testing.T) {
	one := parameter{Value: []float32{0}}
	a := rift.NewAccumulator([]parameter{one, one, one})
	for range 2 {
		wantRefusal(t, errorOf(a.Mean()), "nothing has been added")
		succeed(a.Add([][]float32{{8}, nil, nil}, 1))
		wantRefusal(t, a.Add(nil, 1), "0 gradients were given for 3")
		wantRefusal(t, a.Add([][]float32{nil, nil, {1, 2}}, 1), "gradient 2 has 2 elements, not 1")
		wantRefusal(t, a.Add([][]float32{nil, nil, {1}}, -1), "weight is -1")
		succeed(a.Add([][]float32{nil, nil, {1}}, 0))
		succeed(a.Add([][]float32{nil, {4}, nil}, 3))
		wantEqual(t, must(a.Mean()), [][]float32{{2}, {3}, nil})
	}
	a = nil
	wantRefusal(t, a.Add(nil, 1), "nil")
	wantRefusal(t, errorOf(a.Mean()), "nil")
}

func TestSchedulesRefuse(t *testing.T) {
	wantRefusal(t, errorOf(rift.LinearWarmup{}.Rate(-1)), "step")
	wantRefusal(t, errorOf(rift.StepDecay{}.Rate(0)), "every")
	wantRefusal(t, errorOf(rift.OneCycle{}.Rate(0)), "divisor")
}
