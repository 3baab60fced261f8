package rift_test

import (
	"slices"
	"testing"

	"pyrift/rift"
)

func TestAStepWithRowsMovesOnlyThose(t *testing.T) {
	table, bias := rift.NewParameter("table", make([]float32, 6)), rift.NewParameter("bias", []float32{0})
	sgd := must(rift.NewSGD([]parameter{table, bias}, rift.LearningRate(1)))
	gradients := []rift.Gradient[float32]{
		{Values: []float32{1, 2, 3, 4, 5, 6}, Indices: []int64{2, 0, 2}, Width: 2},
		{Values: []float32{7}},
	}
	must(sgd.StepWithRows(gradients, 1))
	must(sgd.StepWithRows([]rift.Gradient[float32]{{Width: 2}, {}}, 1))
	gradients[0].Indices[1] = 3
	wantError(t, errorOf(sgd.StepWithRows(gradients, 1)), rift.ErrInvalidArgument, "there are 3 rows")
	gradients[0].Width = 0
	wantError(t, errorOf(sgd.StepWithRows(gradients, 1)), rift.ErrInvalidArgument, "rows of 0 elements")
	wantError(t, errorOf(sgd.StepWithRows(nil, 1)), rift.ErrInvalidArgument, "0 gradients for 2")
	if want := []float32{-3, -4, 0, 0, -6, -8}; !slices.Equal(table.Value, want) || bias.Value[0] != -7 {
		t.Errorf("the values are %v and %v, want %v and -7", table.Value, bias.Value, want)
	}
}
