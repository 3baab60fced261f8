package rift

// #include "shim.h"
import "C"

// FullValues returns a float32 copy of each parameter's value, in their order. For [Bf16] and [F16]
// that is the number which training follows: the value with its remainder added. Inside
// [Optimizer.WithAverage] it is the average, before it was rounded to 16 bits.
func (o *Optimizer[T]) FullValues() (full [][]float32, err error) {
	err = o.use(func(n *native) error {
		for _, size := range n.sizes {
			full = append(full, make([]float32, size))
		}
		var l loan
		defer l.Unpin()
		table := lendAll(&l, full)
		return run(n.size, func() C.go_outcome {
			return C.go_adam_full_values(n.adam, table, C.uint64_t(len(full)))
		})
	})
	if err != nil {
		return nil, err
	}
	return full, nil
}
