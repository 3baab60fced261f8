package rift_test

import (
	"slices"
	"testing"

	"pyrift/rift"
)

// The factors' product is the squared gradient exactly, and the values' root mean square is 5.
func TestAdafactorStepsAMatrixByAShareOfItsSize(t *testing.T) {
	w := []rift.Parameter[float32]{
		{Value: []float32{1, 7, 7, 1}, Gradient: []float32{1, -2, -1, 2}, Shape: []int{2, 2}},
	}
	o := must(rift.NewAdafactor(w, rift.LearningRate(0.1), rift.Epsilon1(1e-30)))
	must(o.Step())
	if want := []float32{0.5, 7.5, 7.5, 0.5}; !slices.Equal(w[0].Value, want) {
		t.Errorf("got %v, want %v", w[0].Value, want)
	}
	succeed(o.Close())
}
