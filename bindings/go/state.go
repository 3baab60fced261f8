package rift

// #include "shim.h"
import "C"

import (
	"cmp"
	"maps"
	"slices"
	"unsafe"
)

// State is a copy of what an optimizer has learnt, under the same keys as in C and Python, whether
// it is paged or not. [encoding/gob] can save it as it is.
//
//	"step"                 []int64 of one element
//	"step.<name>"          the same, only for a parameter that has missed steps
//	"mode"                 the same, only for a rule that has an eval mode
//	"<number>.<name>"      []float64 of one element, for a running number such as ema_count
//	"<slot>.<name>"        []float32 or []float64; []uint16 for the bits of BFloat16;
//	                       []int8 for Int8, or []uint8 if the slot is a second moment
//	"<slot>_scale.<name>"  []int16, one per block of Int8
//	"remainder.<name>"     for a 16-bit value: []int16, or []int8 with Int8
//
// Each rule's constructor names its slots. To resume exactly, save the [Guard] too.
type State map[string]any

// stateType is one of the kinds of slice in a State.
type stateType struct {
	make     func(size int) any
	describe func(slice any) (array C.rt_array, isOfType bool)
}

func stateTypeOf[E any](dtype C.rt_dtype) stateType {
	return stateType{
		make: func(size int) any { return make([]E, size) },
		describe: func(slice any) (C.rt_array, bool) {
			typed, ok := slice.([]E)
			return arrayOf(typed, dtype), ok
		},
	}
}

var stateTypes = map[C.rt_dtype]stateType{
	C.RT_FLOAT32:  stateTypeOf[float32](C.RT_FLOAT32),
	C.RT_FLOAT64:  stateTypeOf[float64](C.RT_FLOAT64),
	C.RT_BFLOAT16: stateTypeOf[uint16](C.RT_BFLOAT16),
	C.RT_INT64:    stateTypeOf[int64](C.RT_INT64),
	C.RT_INT16:    stateTypeOf[int16](C.RT_INT16),
	C.RT_INT8:     stateTypeOf[int8](C.RT_INT8),
	C.RT_UINT8:    stateTypeOf[uint8](C.RT_UINT8),
}

func (s State) array(key string) (C.rt_array, error) {
	for _, t := range stateTypes {
		if array, ok := t.describe(s[key]); ok {
			return array, nil
		}
	}
	return C.rt_array{}, refuse("the state's %q is a %T, which cannot be loaded", key, s[key])
}

// State returns a copy of the state.
func (o *Optimizer[T]) State() (State, error) {
	state := State{}
	err := o.use(func(n *native) error {
		var count C.uint64_t
		err := check(C.go_adam_state_entry_count(n.adam, &count))
		for i := C.uint64_t(0); i < count && err == nil; i++ {
			err = n.readEntry(i, state)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return state, nil
}

func (n *native) readEntry(index C.uint64_t, into State) error {
	entry := &C.rt_state_entry{struct_size: C.sizeof_rt_state_entry}
	if err := check(C.go_adam_state_entry(n.adam, index, entry)); err != nil {
		return err
	}
	key := C.GoString(entry.key)
	t, known := stateTypes[entry.array.dtype]
	if !known {
		return refuse("the state's %q is of a type that is newer than this package", key)
	}
	into[key] = t.make(int(entry.array.size))
	array, _ := t.describe(into[key])
	var l loan
	defer l.Unpin()
	destination := l.pointerTo(array)
	return run(l.elements, func() C.go_outcome {
		return C.go_adam_read_state(n.adam, entry.key, destination)
	})
}

// LoadState replaces the whole state with a copy of state, converted to the optimizer's precision.
// It refuses missing and unknown keys, wrong lengths, numbers that are not finite, and negative
// counts or second moments. The hyperparameters stay as they are, and the reference of the [Guard]
// starts afresh.
func (o *Optimizer[T]) LoadState(state State) error {
	return o.use(func(n *native) (err error) {
		var l loan
		defer l.Unpin()
		keys, arrays := make([]*C.char, len(state)+1), make([]C.rt_array, len(state)+1)
		for i, key := range slices.Sorted(maps.Keys(state)) { // so that errors are repeatable
			if keys[i], err = l.text("the key", key); err != nil {
				return err
			}
			if arrays[i], err = state.array(key); err != nil {
				return err
			}
			l.array(arrays[i])
		}
		keyTable, arrayTable := unsafe.SliceData(keys), unsafe.SliceData(arrays)
		return run(l.elements, func() C.go_outcome {
			return C.go_adam_load_state(n.adam, keyTable, arrayTable, C.uint64_t(len(state)))
		})
	})
}

// Summary is an optimizer's counters and the size of its state.
type Summary struct {
	Steps        int // successful ones
	SkippedSteps int // see [SkipNonFinite]
	StatePages   int // 0 without [PagedState]
	StateBytes   int // without padding
}

// Summary returns the counters and the size of the state.
func (o *Optimizer[T]) Summary() (Summary, error) {
	var steps, skipped C.int64_t
	var pages, bytes C.uint64_t
	err := o.use(func(n *native) error {
		return cmp.Or(
			check(C.go_adam_step_count(n.adam, &steps)),
			check(C.go_adam_skipped_step_count(n.adam, &skipped)),
			check(C.go_adam_state_page_count(n.adam, &pages)),
			check(C.go_adam_state_payload_bytes(n.adam, &bytes)))
	})
	return Summary{int(steps), int(skipped), int(pages), int(bytes)}, err
}
