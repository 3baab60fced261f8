package rift

// #include "shim.h"
import "C"

import (
	"runtime"
	"strings"
	"unsafe"
)

// Float is what losses and the helpers for gradients take.
type Float interface{ ~float32 | ~float64 }

// Element is the type of an optimizer's values and gradients.
type Element interface{ Float | Bf16 | F16 }

// Bf16 is the bits of a bfloat16. An optimizer keeps what rounding leaves out of such a value, so
// small updates add up, and [Optimizer.FullValues] gives the sum.
type Bf16 uint16

// F16 is the bits of an IEEE float16, used as [Bf16] is.
type F16 uint16

// arrayOf describes a slice. A nil one is absent, and an empty one is not.
func arrayOf[E any](slice []E, dtype C.rt_dtype) C.rt_array {
	data := unsafe.Pointer(unsafe.SliceData(slice))
	return C.rt_array{data: data, size: C.uint64_t(len(slice)), dtype: dtype}
}

func floats[T Element](slice []T) C.rt_array {
	switch any(T(0)).(type) {
	case Bf16:
		return arrayOf(slice, C.RT_BFLOAT16)
	case F16:
		return arrayOf(slice, C.RT_FLOAT16)
	}
	if unsafe.Sizeof(T(0)) == 4 {
		return arrayOf(slice, C.RT_FLOAT32)
	}
	return arrayOf(slice, C.RT_FLOAT64)
}

// A loan is the Go memory that librift may use, until Unpin.
//
// Pass a struct that holds lent memory as a pointer variable, never as &x or by value. For those
// cgo checks the whole object around each slice, and panics if the slice is an array field of a
// struct that also has pointers.
type loan struct {
	runtime.Pinner
	elements int // in all the arrays that were lent
}

func (l *loan) array(array C.rt_array) C.rt_array {
	l.Pin(array.data)
	l.elements += int(array.size)
	return array
}

func (l *loan) pointerTo(array C.rt_array) *C.rt_array {
	lent := l.array(array)
	return &lent
}

// lendAll returns a table of the slices, which is not nil even if there are none.
func lendAll[T Element](l *loan, slices [][]T) *C.rt_array {
	table := make([]C.rt_array, len(slices)+1)
	for i, slice := range slices {
		table[i] = l.array(floats(slice))
	}
	l.Pin(&table[0])
	return &table[0]
}

// text lends a copy of s as a C string.
func (l *loan) text(what, s string) (*C.char, error) {
	if strings.ContainsRune(s, 0) {
		return nil, refuse("%s %q contains a NUL", what, s)
	}
	terminated := append([]byte(s), 0)
	l.Pin(&terminated[0])
	return (*C.char)(unsafe.Pointer(&terminated[0])), nil
}
