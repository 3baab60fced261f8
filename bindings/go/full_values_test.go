package rift_test

import (
	"reflect"
	"testing"

	"pyrift/rift"
)

func checkSmallUpdatesAddUp[T rift.Bf16 | rift.F16](t *testing.T, one T) {
	t.Helper()
	w := rift.NewParameter("w", []T{one, one})
	sgd := must(rift.NewSGD([]rift.Parameter[T]{w}, rift.LearningRate(0x1p-14)))
	for range 3 {
		w.Gradient[0] = one
		must(sgd.Step())
	}
	if want := []T{one, one}; !reflect.DeepEqual(w.Value, want) {
		t.Errorf("the value is %v, want %v", w.Value, want)
	}
	resumed := must(rift.NewSGD([]rift.Parameter[T]{w}))
	succeed(resumed.LoadState(must(sgd.State())))
	for _, each := range []*rift.Optimizer[T]{sgd, resumed} {
		if got, want := must(each.FullValues()), [][]float32{{1 - 3*0x1p-14, 1}}; !reflect.DeepEqual(got, want) {
			t.Errorf("the full values are %v, want %v", got, want)
		}
	}
	succeed(sgd.Close())
	wantError(t, errorOf(sgd.FullValues()), rift.ErrClosed, "")
}

func TestFullValuesHaveWhatRoundingLeftOut(t *testing.T) {
	checkSmallUpdatesAddUp(t, rift.Bf16(0x3f80))
	checkSmallUpdatesAddUp(t, rift.F16(0x3c00))
}
