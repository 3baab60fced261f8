package rift

// #include "shim.h"
import "C"

import "unsafe"

// A Gradient for [Optimizer.StepWithRows] is dense, or zero but for some rows, as that of an
// embedding table is. The zero Gradient leaves its parameter alone.
type Gradient[T Element] struct {
	// Values has the whole gradient if Width is 0, and otherwise one row for each index.
	Values []T
	// Indices are those of the rows, in any order. A row that is listed twice is summed.
	Indices []int64
	// Width is the number of elements in a row.
	Width int
}

// StepWithRows is [Optimizer.StepWith] for gradients that may be sparse. Under [NewSGD] and
// [NewAdagrad] it takes time only for the rows that are listed, unless an option such as a momentum
// or a weight decay moves the others too.
func (o *Optimizer[T]) StepWithRows(gradients []Gradient[T], scale float64) (stats StepStats, err error) {
	err = o.use(func(n *native) error {
		if len(gradients) != len(n.sizes) {
			return refuse("there are %d gradients for %d parameters", len(gradients), len(n.sizes))
		}
		var l loan
		defer l.Unpin()
		table := make([]C.rt_array, len(gradients))
		for i, gradient := range gradients {
			table[i] = gradient.lend(&l, n.sizes[i])
		}
		first := unsafe.SliceData(table)
		stats, err = takeStep(n.size, &n.stats, func() C.go_outcome {
			return C.go_adam_step_with(n.adam, first, C.uint64_t(len(table)), C.double(scale), &n.stats)
		})
		return err
	})
	return stats, err
}

// lend describes the gradient of a parameter of so many elements.
func (g Gradient[T]) lend(l *loan, size int) C.rt_array {
	values := l.array(floats(g.Values))
	if g.Width == 0 && len(g.Indices) == 0 {
		return values
	}
	indices := l.array(arrayOf(g.Indices, C.RT_INT64))
	rows := &C.rt_sparse_rows{
		struct_size: C.sizeof_rt_sparse_rows,
		indices:     (*C.int64_t)(indices.data),
		count:       indices.size,
		width:       C.uint64_t(g.Width),
		values:      values,
	}
	l.Pin(rows)
	return C.rt_array{data: unsafe.Pointer(rows), size: C.uint64_t(size), dtype: C.RT_SPARSE_ROWS}
}
