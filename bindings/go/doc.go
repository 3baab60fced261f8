// Package rift turns gradients into new parameter values, and computes losses with their
// gradients. It binds the C library librift, which it finds through pkg-config.
//
// An [Optimizer] updates float32 or float64 slices in place, by one of the [Rules]. A step is all
// or nothing: a NaN or an overflow changes no value and no state.
//
// # Errors
//
// A call that returns an error has changed nothing. The error names the cause, down to the element,
// and matches one of the Err variables under [errors.Is].
//
// # Losses
//
// A loss returns its value and writes its gradient into its first argument, or its first two if it
// has two trained inputs. Pass nil for the value alone. A gradient may be the very slice of an
// input, which it then replaces; any other overlap is refused. A matrix is a slice that holds row
// after row, with a number of columns. Lengths must match: nothing broadcasts.
//
// # Concurrency
//
// Everything may be called from any goroutine. Large calls use all cores and take turns: see
// [SetThreadCount]. The race detector does not see what librift reads and writes.
package rift
