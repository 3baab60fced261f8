package rift

/*
#include "shim.h"

extern int32_t riftMultiply(uintptr_t handle, rt_product *product);

static inline int32_t go_multiply(void *context, const rt_product *product) {
    return riftMultiply((uintptr_t)context, (rt_product *)product);
}

static inline go_outcome go_set_products(rt_adam *adam, uintptr_t handle, rt_dtype type) {
    const rt_products products = {.struct_size = sizeof products,
                                  .context = (void *)handle,
                                  .multiply = go_multiply,
                                  .types = 1U << type};
    return go_adam_set_products(adam, &products);
}
*/
import "C"

import (
	"fmt"
	"runtime/cgo"
	"unsafe"
)

// A Matrix is row-major, as in BLAS: element (row, column) is Data[row*Stride+column], with row and
// column exchanged if it is Transposed.
type Matrix[T Float] struct {
	Data       []T
	Stride     int
	Transposed bool
}

// A Product asks for A times B to be stored in C, which is never transposed. A is Rows by Inner, and
// B is Inner by Columns. The slices are valid only during the call.
type Product[T Float] struct {
	Rows, Inner, Columns int
	A, B, C              Matrix[T]
}

// Products gives Muon its matrix products, from any library. If multiply fails or panics, the step
// changes nothing, and returns that error or goes on with that panic. It may run on another
// goroutine than the step's, and must not call this package.
func Products[T Float](multiply func(Product[T]) error) Option {
	return optionFunc(func(s *settings) error {
		if multiply == nil {
			return refuse("the function for products is nil")
		}
		s.multiplier = &multiplier{dtype: floats[T](nil).dtype}
		s.multiplier.multiply = func(all *C.rt_product) error {
			p := Product[T]{Rows: int(all.rows), Inner: int(all.inner), Columns: int(all.columns)}
			for i := range int(all.count) {
				p.A = matrixAt[T](all.a, i, p.Rows, p.Inner)
				p.B = matrixAt[T](all.b, i, p.Inner, p.Columns)
				p.C = matrixAt[T](all.c, i, p.Rows, p.Columns)
				if err := multiply(p); err != nil {
					return err
				}
			}
			return nil
		}
		return nil
	})
}

func matrixAt[T Float](of C.rt_matrices, index, rows, columns int) Matrix[T] {
	if of.is_transposed != 0 {
		rows, columns = columns, rows
	}
	start, stride := index*int(of.stride), int(of.leading)
	data := unsafe.Slice((*T)(of.data), start+(rows-1)*stride+columns)[start:]
	return Matrix[T]{data, stride, of.is_transposed != 0}
}

type multiplier struct {
	multiply func(*C.rt_product) error
	dtype    C.rt_dtype
	handle   cgo.Handle
	// Neither an error nor a panic can pass through librift, so they wait here for the step to end.
	err      error
	panicked any
}

func (m *multiplier) attach(adam *C.rt_adam) error {
	m.handle = cgo.NewHandle(m)
	return check(C.go_set_products(adam, C.uintptr_t(m.handle), m.dtype))
}

//export riftMultiply
func riftMultiply(handle C.uintptr_t, product *C.rt_product) (code C.int32_t) {
	m := cgo.Handle(handle).Value().(*multiplier)
	defer func() {
		if m.panicked = recover(); m.panicked != nil || m.err != nil {
			code = 1
		}
	}()
	m.err = m.multiply(product)
	return 0
}

// explain gives the cause of a failed step, if that was one of these products, and else err.
func (m *multiplier) explain(err error) error {
	if m == nil {
		return err
	}
	cause, panicked := m.err, m.panicked
	m.err, m.panicked = nil, nil
	if panicked != nil {
		panic(panicked)
	}
	if cause != nil {
		return fmt.Errorf("rift: a matrix product failed: %w", cause)
	}
	return err
}
