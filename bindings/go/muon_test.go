package rift_test

import (
	"errors"
	"math"
	"slices"
	"testing"

	"pyrift/rift"
)

func at[T rift.Float](m rift.Matrix[T], row, column int) T {
	if m.Transposed {
		row, column = column, row
	}
	return m.Data[row*m.Stride+column]
}

func multiply[T rift.Float](p rift.Product[T]) error {
	for row := range p.Rows {
		for column := range p.Columns {
			var sum T
			for i := range p.Inner {
				sum += at(p.A, row, i) * at(p.B, i, column)
			}
			p.C.Data[row*p.C.Stride+column] = sum
		}
	}
	return nil
}

// iterated is what the iteration makes of one singular value.
func iterated(s float64) float64 {
	for range 5 {
		s = 3.4445*s - 4.775*math.Pow(s, 3) + 2.0315*math.Pow(s, 5)
	}
	return s
}

func stackOf(count int, matrix []float64, rows, columns int) []rift.Parameter[float64] {
	gradient := slices.Repeat(matrix, count)
	value := make([]float64, len(gradient))
	return []rift.Parameter[float64]{{Value: value, Gradient: gradient, Shape: []int{count, rows, columns}}}
}

// Its rows are orthogonal, and of lengths 3 and 4.
var wide = []float64{1.5, 1.5, 1.5, 1.5, 2, -2, 2, -2}

func TestEachSingularValueGoesThroughTheIteration(t *testing.T) {
	tall := []float64{1.5, 2, 1.5, -2, 1.5, 2, 1.5, -2}
	// The second is large enough to be stepped on the thread that leads the team.
	for factor, w := range map[float64][]rift.Parameter[float64]{
		1: stackOf(2, wide, 2, 4), math.Sqrt2: stackOf(5000, tall, 4, 2),
	} {
		gradient := slices.Clone(w[0].Gradient)
		o := must(rift.NewMuon(w, rift.LearningRate(1), rift.Stacked(true), rift.Products(multiply[float64])))
		must(o.Step())
		for i, g := range gradient {
			want := -factor * math.Copysign(iterated(2*math.Abs(g)/5), g) / 2
			if got := w[0].Value[i]; math.Abs(got-want) > 1e-12 {
				t.Fatalf("element %d is %v, not %v", i, got, want)
			}
		}
		succeed(o.Close())
	}
}

func TestAProductThatFailsOrPanicsChangesNothing(t *testing.T) {
	noBLAS, w := errors.New("no BLAS"), stackOf(1, wide, 2, 4)
	product := func(rift.Product[float32]) error { return noBLAS }
	o := must(rift.NewMuon(w, rift.Products(func(p rift.Product[float32]) error { return product(p) })))
	partner := must(rift.NewSGD(one(1)))
	for _, err := range []error{errorOf(o.Step()), errorOf(rift.StepTogether(partner, o))} {
		if !errors.Is(err, noBLAS) {
			t.Errorf("got %v", err)
		}
	}
	product = func(rift.Product[float32]) error { panic("on fire") }
	func() {
		defer func() { wantEqual(t, recover(), "on fire") }()
		_, _ = o.Step()
	}()
	if !slices.Equal(w[0].Gradient, wide) || !slices.Equal(w[0].Value, make([]float64, 8)) {
		t.Errorf("the parameter has changed to %v", w[0])
	}
	product = multiply[float32]
	wantEqual(t, must(rift.StepTogether(partner, o)).Step, 1)
}

func TestShapesAndProductsAreAskedForByName(t *testing.T) {
	wantRefusal(t, errorOf(rift.NewMuon(one(1))), "fewer than two axes")
	wantRefusal(t, errorOf(rift.NewMuon(stackOf(1, wide, -2, -4))), "does not multiply out")
	wantRefusal(t, errorOf(must(rift.NewMuon(stackOf(1, wide, 2, 4))).Step()), "needs matrix products")
	wantRefusal(t, errorOf(rift.NewSGD(one(1), rift.Products(multiply[float64]))), "takes no matrix products")
	wantRefusal(t, errorOf(rift.NewMuon(stackOf(1, wide, 2, 4), rift.Products[float64](nil))), "is nil")
}
