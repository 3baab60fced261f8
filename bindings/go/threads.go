package rift

// #include "shim.h"
import "C"

import (
	"runtime"
	"sync"
)

// OpenMP keeps a team of workers for each thread that has ever called it, and a goroutine wanders
// over all of Go's threads, which never exit. So that there is one team and not one for each of
// them, every call that might use a team is made from the same thread.

// librift splits no call on fewer elements than this.
const leastParallelElements = 1 << 16

var teamLeader = struct {
	turn     sync.Mutex
	calls    chan func() C.go_outcome
	outcomes chan C.go_outcome
}{calls: make(chan func() C.go_outcome, 1), outcomes: make(chan C.go_outcome, 1)}

func init() {
	go func() {
		runtime.LockOSThread()
		for call := range teamLeader.calls {
			teamLeader.outcomes <- call()
		}
	}()
}

// run makes a call that reads so many elements, on the thread that suits it.
func run(elements int, call func() C.go_outcome) error {
	if errABI != nil {
		return errABI
	}
	if elements < leastParallelElements || ThreadCount() == 1 {
		return check(call())
	}
	teamLeader.turn.Lock()
	defer teamLeader.turn.Unlock()
	teamLeader.calls <- call
	return check(<-teamLeader.outcomes)
}
