package rift_test

import (
	"bytes"
	"encoding/gob"
	"fmt"
	"maps"
	"reflect"
	"testing"

	"pyrift/rift"
)

func TestARunResumesExactly(t *testing.T) {
	const size = 200
	for precision, want := range map[rift.Precision]struct {
		secondMoment string
		bytes        int
	}{
		rift.FullPrecision: {"[]float32", 8 * size},
		rift.BFloat16:      {"[]uint16", 4 * size},
		rift.Int8:          {"[]uint8", 2 * (size + 2*4)},
	} {
		for _, storage := range []rift.Option{rift.PagedState(rift.BlockSize), rift.SpillState(t.TempDir())} {
			first, w := adamOver(t, size, rift.StatePrecision(precision), rift.Seed(7))
			train(first, w, 0, 3)
			var file bytes.Buffer
			var state rift.State
			succeed(gob.NewEncoder(&file).Encode(must(first.State())))
			succeed(gob.NewDecoder(&file).Decode(&state))
			wantEqual(t, fmt.Sprintf("%T", state["exp_avg_sq.w"]), want.secondMoment)

			second, resumed := adamOver(t, size, rift.StatePrecision(precision), rift.Seed(7), storage)
			copy(resumed.Value, w.Value)
			succeed(second.LoadState(state))
			train(first, w, 3, 6)
			train(second, resumed, 3, 6)
			wantEqual(t, resumed.Value, w.Value)
			wantEqual(t, must(second.State()), must(first.State()))
			wantEqual(t, must(second.Summary()).StateBytes, want.bytes)
		}
	}
}

func TestTheSeedChoosesTheRounding(t *testing.T) {
	state := func(seed uint64) rift.State {
		o, w := adamOver(t, 100, rift.StatePrecision(rift.BFloat16), rift.Seed(seed))
		train(o, w, 0, 1)
		return must(o.State())
	}
	wantEqual(t, reflect.DeepEqual(state(1), state(2)), false)
}

func TestLoadStateConverts(t *testing.T) {
	o, _ := adamOver(t, 1)
	step := []int64{4}
	succeed(o.LoadState(rift.State{"step": step, "exp_avg.w": []float64{-2}, "exp_avg_sq.w": []uint16{0x3f80}}))
	wantEqual(t, must(o.State()), rift.State{"step": step, "exp_avg.w": []float32{-2}, "exp_avg_sq.w": []float32{1}})
}

func TestLoadStateRefuses(t *testing.T) {
	o, w := adamOver(t, 2)
	stale := must(o.State())
	train(o, w, 0, 1)
	before := must(o.State())
	wantRefusal(t, o.LoadState(nil), "lacks 'step'")
	for text, change := range map[string]rift.State{
		"is a <nil>":        {"step": nil},
		"is a int":          {"step": 3},
		"'step'":            {"step": []int64(nil)},
		"contains a NUL":    {"step\x00": []int64{1}},
		"exp_avg.typo":      {"exp_avg.typo": []float32{0, 0}},
		"1 elements, not 2": {"exp_avg.w": []float32{0}},
		"0 elements, not 2": {"exp_avg.w": []float32(nil)},
		"negative":          {"exp_avg_sq.w": []float32{0, -1}},
	} {
		state := maps.Clone(stale)
		maps.Copy(state, change)
		wantRefusal(t, o.LoadState(state), text)
	}
	wantEqual(t, must(o.State()), before)
}
