package rift

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"unsafe"
)

// The kinds of error, for [errors.Is].
var (
	// ErrInvalidArgument is a wrong length, an overlap, an option out of range or a bad state.
	ErrInvalidArgument = errors.New("rift: invalid argument")
	// ErrNonFinite is a NaN or an infinity in a value or a gradient.
	ErrNonFinite = errors.New("rift: non-finite input")
	// ErrOverflow is a result, a norm or a counter that does not fit its type.
	ErrOverflow = errors.New("rift: overflow")
	// ErrOutOfMemory is a failure to allocate outside Go's heap.
	ErrOutOfMemory = errors.New("rift: out of memory")
	// ErrUnavailable means that librift cannot run here: the copy that was loaded has another ABI
	// version than the header, or RIFT_ISA names an instruction set that this CPU lacks.
	ErrUnavailable = errors.New("rift: unavailable")
	// ErrClosed is any use of an [Optimizer] that is closed, or was not made by a constructor.
	ErrClosed = errors.New("rift: the optimizer is closed")
)

var errorKinds = map[C.rt_status]error{
	C.RT_ERROR_INVALID_ARGUMENT:    ErrInvalidArgument,
	C.RT_ERROR_NONFINITE:           ErrNonFinite,
	C.RT_ERROR_OVERFLOW:            ErrOverflow,
	C.RT_ERROR_OUT_OF_MEMORY:       ErrOutOfMemory,
	C.RT_ERROR_BACKEND_UNAVAILABLE: ErrUnavailable,
}

// check turns what a shim returned into an error, and frees its message.
func check(outcome C.go_outcome) error {
	if outcome.status == C.RT_OK {
		return nil
	}
	defer C.free(unsafe.Pointer(outcome.message))
	kind := errorKinds[outcome.status]
	if kind == nil {
		kind = errors.New("rift: " + C.GoString(C.rt_status_string(outcome.status)))
	}
	return fmt.Errorf("%w: %s", kind, C.GoString(outcome.message))
}

func refuse(format string, arguments ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalidArgument, fmt.Sprintf(format, arguments...))
}
