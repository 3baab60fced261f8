package rift

// #cgo pkg-config: rift
// #include "shim.h"
import "C"

import "fmt"

// errABI is what every call returns if the library that was loaded does not fit the header.
var errABI = func() error {
	if loaded := C.rt_abi_version(); loaded != C.RT_ABI_VERSION {
		return fmt.Errorf("%w: librift has ABI version %d, but this program was built for %d",
			ErrUnavailable, loaded, C.RT_ABI_VERSION)
	}
	return nil
}()

// Version returns the release of librift, such as "0.1.0".
func Version() string { return C.GoString(C.rt_version()) }

// InstructionSet names the kernels in use: "baseline", "avx2" or "avx512".
func InstructionSet() (string, error) {
	var name *C.char
	err := run(0, func() C.go_outcome { return C.go_instruction_set(&name) })
	return C.GoString(name), err
}

// SetThreadCount sets the most threads that a call uses. The default, 0, follows OMP_NUM_THREADS or
// else the number of cores. Results never depend on it.
//
// Calls that are large enough for several threads share one set of them, and so take turns. With a
// count of 1 every call stays on its goroutine, and any number run side by side.
func SetThreadCount(count int) error {
	if int(int32(count)) != count {
		return refuse("the thread count is %d, which is out of range", count)
	}
	return run(0, func() C.go_outcome { return C.go_set_thread_count(C.int32_t(count)) })
}

// ThreadCount returns the most threads that a call uses.
func ThreadCount() int { return int(C.go_thread_count()) }
