package rift_test

import (
	"fmt"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"pyrift/rift"
)

// Calls on so many elements use several threads.
const large = 1 << 18

func inParallel(count int, f func(index int)) {
	var running sync.WaitGroup
	for index := range count {
		running.Add(1)
		go func() {
			defer running.Done()
			f(index)
		}()
	}
	running.Wait()
}

func useThreads(t *testing.T, count int) {
	succeed(rift.SetThreadCount(count))
	t.Cleanup(func() { succeed(rift.SetThreadCount(0)) })
}

func TestEachGoroutineGetsItsOwnMessage(t *testing.T) {
	inParallel(200, func(index int) {
		size := 1
		if index%20 == 0 {
			size = large
		}
		w := rift.NewParameter(fmt.Sprint("w", index), make([]float32, size))
		o := must(rift.NewSGD([]parameter{w}))
		defer o.Close()
		w.Gradient[0] = nan
		for range 50 {
			wantError(t, errorOf(o.Step()), rift.ErrNonFinite, "'"+w.Name+"'")
			wantRefusal(t, o.Set(rift.LearningRate(float64(-1-index))), fmt.Sprintf("is %d;", -1-index))
			runtime.Gosched()
		}
	})
}

func TestCloseRacesWithStep(t *testing.T) {
	for round := range 40 {
		o, _ := adamOver(t, []int{10, 10, 10, large}[round%4])
		var closes atomic.Int32
		inParallel(8, func(index int) {
			var err error
			for step := 0; err == nil; step++ {
				if index%2 == 0 && step == round%3 && o.Close() == nil {
					closes.Add(1)
				}
				_, err = o.Step()
			}
			wantError(t, err, rift.ErrClosed, "")
		})
		wantEqual(t, closes.Load(), 1)
	}
}

func TestGoroutinesTakeTurns(t *testing.T) {
	shared, sharedW := adamOver(t, 100)
	serial, serialW := adamOver(t, 100)
	gradients := [][]float32{random(1, 100)}
	inParallel(50, func(int) { must(shared.StepWith(gradients, 1)) })
	for range 50 {
		must(serial.StepWith(gradients, 1))
	}
	wantEqual(t, sharedW.Value, serialW.Value)
}

func TestThreadCount(t *testing.T) {
	var values [][]float32
	for _, count := range []int{1, 3} {
		useThreads(t, count)
		wantEqual(t, rift.ThreadCount(), count)
		o, w := adamOver(t, large)
		train(o, w, 0, 2)
		values = append(values, w.Value)
	}
	wantEqual(t, values[0], values[1])
	wantRefusal(t, rift.SetThreadCount(-1), "is -1; it must be in [0, 1024]")
	wantRefusal(t, rift.SetThreadCount(1<<32+1), "is 4294967297")
}

func threadsInProcess() int { return len(must(os.ReadDir("/proc/self/task"))) }

// This also fails if librift comes to split smaller calls than the package expects.
func TestCallingThreadsKeepNoTeams(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("needs /proc")
	}
	const callers = 16
	useThreads(t, 2)
	var turn sync.Mutex
	var locked, called sync.WaitGroup
	locked.Add(callers)
	called.Add(callers)
	callersWithNewThreads := 0
	inParallel(callers, func(int) {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		locked.Done()
		locked.Wait()
		turn.Lock()
		before := threadsInProcess()
		for _, size := range []int{1<<15 - 1, 1<<16 - 1, 1 << 16, large} {
			callEverything(size)
		}
		if threadsInProcess() > before {
			callersWithNewThreads++
		}
		turn.Unlock()
		called.Done()
		called.Wait()
	})
	// Go starts a few threads of its own, when it likes.
	if callersWithNewThreads > callers/2 {
		t.Errorf("%d of %d calling threads left more threads behind", callersWithNewThreads, callers)
	}
}

func callEverything(size int) {
	w := rift.NewParameter("w", make([]float32, size))
	parameters, gradients := []parameter{w}, [][]float32{w.Gradient}
	o := must(rift.NewAdam(parameters, rift.AMSGrad(true)))
	defer o.Close()
	succeed(o.LoadState(must(o.State())))
	must(o.Step())
	must(o.StepWith(gradients, 1))
	succeed(o.ZeroGradients())
	must(rift.MSE(w.Gradient, w.Value, w.Value))
	must(rift.ClipGradientNorm(gradients, 1))
	succeed(rift.NewAccumulator(parameters).Add(gradients, 1))
}
