package rift_test

import (
	"runtime"
	"testing"
	"time"
	"weak"

	"pyrift/rift"
)

func TestUseAfterClose(t *testing.T) {
	closed, w := adamOver(t, 2)
	state := must(closed.State())
	succeed(closed.Close())
	gradients := [][]float32{w.Gradient}
	for _, o := range []*optimizer{closed, nil, {}} {
		for _, err := range []error{
			o.Close(), errorOf(o.Step()), errorOf(o.StepScaled(2)), errorOf(o.StepWith(gradients, 1)),
			o.ZeroGradients(), o.Rebind([][]float32{w.Value}, gradients),
			o.Set(rift.Beta1(0)), o.SetInGroup("", rift.Beta1(0)),
			errorOf(o.Get("beta1")), errorOf(o.GetInGroup("", "beta1")),
			errorOf(o.State()), o.LoadState(state), errorOf(o.Summary()),
		} {
			wantError(t, err, rift.ErrClosed, "")
		}
	}
}

// isCollected waits for the collector, which also gives it time to panic at a forgotten Pinner.
func isCollected[V any](memory weak.Pointer[V]) bool {
	for range 1000 {
		runtime.GC()
		if time.Sleep(time.Millisecond); memory.Value() == nil {
			return true
		}
	}
	return false
}

func TestSlicesAreLetGo(t *testing.T) {
	kept, _ := adamOver(t, 100)
	var closed *optimizer
	for name, use := range map[string]func(value []float32){
		"dropped": func(value []float32) { must(must(rift.NewAdam([]parameter{{Value: value}})).Step()) },
		"closed": func(value []float32) {
			closed = must(rift.NewAdam([]parameter{{Value: value}}))
			succeed(closed.Close())
		},
		"refused": func(value []float32) {
			wantRefusal(t, errorOf(rift.NewAdam([]parameter{{Value: value}}, rift.Beta1(2))), "beta1")
		},
		"passed": func(value []float32) { must(kept.StepWith([][]float32{value}, 1)) },
		"rebound": func(value []float32) {
			succeed(kept.Rebind([][]float32{value}, [][]float32{nil}))
			succeed(kept.Rebind([][]float32{random(0, 100)}, [][]float32{nil}))
		},
	} {
		value := random(0, 100)
		memory := weak.Make(&value[0])
		if use(value); !isCollected(memory) {
			t.Errorf("a slice is still held once %s", name)
		}
	}
	runtime.KeepAlive(closed)
}

func TestAnOptimizerKeepsItsSlices(t *testing.T) {
	w := rift.NewParameter("w", random(0, 100))
	value, gradient := weak.Make(&w.Value[0]), weak.Make(&w.Gradient[0])
	o := must(rift.NewAdam([]parameter{w}))
	defer o.Close()
	runtime.GC()
	runtime.GC()
	wantEqual(t, value.Value() != nil && gradient.Value() != nil, true)
}

func TestACopyOutlivesTheOriginal(t *testing.T) {
	original := must(rift.NewAdam([]parameter{rift.NewParameter("w", random(0, 2))}))
	copied := *original
	wantEqual(t, isCollected(weak.Make(original)), true)
	wantEqual(t, isCollected(weak.Make(new([4]int))), true) // a round more, for the cleanups
	if _, err := copied.Step(); err != nil {
		t.Fatal(err)
	}
	second := copied
	succeed(second.Close())
	wantError(t, copied.Close(), rift.ErrClosed, "")
}

type weight float32

// A layer has its numbers in the same object as a pointer, which cgo is particular about.
type layer struct {
	next            *layer
	value, gradient [2]weight
}

var globalLayer layer

func TestSlicesOfArrayFields(t *testing.T) {
	for _, l := range []*layer{new(layer), &globalLayer} {
		*l = layer{next: new(layer)}
		value, gradient := l.value[:], l.gradient[:]
		parameters := []rift.Parameter[weight]{{Value: value, Gradient: gradient}}
		o := must(rift.NewSGD(parameters, rift.LearningRate(1)))
		must(rift.MSE(gradient, value, []weight{1, 2}))
		must(rift.CrossEntropy(nil, value, []int{0}, 2, rift.ClassWeights(gradient)))
		must(rift.ClipGradientNorm([][]weight{gradient}, 10))
		succeed(rift.NewAccumulator(parameters).Add([][]weight{gradient}, 1))
		must(o.StepWith([][]weight{gradient}, 1))
		succeed(o.Rebind([][]weight{value}, [][]weight{gradient}))
		must(o.Step())
		succeed(o.Close())
		wantEqual(t, l.value, [2]weight{2, 4})
	}
}
