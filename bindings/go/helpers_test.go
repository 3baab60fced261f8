package rift_test

import (
	"errors"
	"math"
	"math/rand/v2"
	"reflect"
	"strings"
	"testing"

	"pyrift/rift"
)

type (
	parameter = rift.Parameter[float32]
	optimizer = rift.Optimizer[float32]
)

var nan = float32(math.NaN())

// must is for the calls that a test only builds on.
func must[V any](value V, err error) V {
	succeed(err)
	return value
}

func succeed(err error) {
	if err != nil {
		panic(err)
	}
}

func errorOf[V any](_ V, err error) error { return err }

func wantError(t *testing.T, err, kind error, text string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), text) {
		t.Errorf("got the error %q, want %q with %q", err, kind, text)
	}
}

func wantRefusal(t *testing.T, err error, text string) {
	t.Helper()
	wantError(t, err, rift.ErrInvalidArgument, text)
}

func wantEqual[V any](t *testing.T, got, want V) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %.200v, want %.200v", got, want)
	}
}

func random(seed, size int) []float32 {
	source := rand.New(rand.NewPCG(uint64(seed), 0))
	numbers := make([]float32, size)
	for i := range numbers {
		numbers[i] = float32(source.NormFloat64())
	}
	return numbers
}

// adamOver gives an optimizer of one parameter, w, which is the same each time.
func adamOver(t *testing.T, size int, options ...rift.Option) (*optimizer, parameter) {
	w := rift.NewParameter("w", random(0, size))
	o := must(rift.NewAdam([]parameter{w}, options...))
	t.Cleanup(func() { o.Close() })
	return o, w
}

// train takes the steps [first, last), each with a gradient of its own.
func train(o *optimizer, w parameter, first, last int) {
	for step := first; step < last; step++ {
		copy(w.Gradient, random(1+step, len(w.Gradient)))
		must(o.Step())
	}
}
