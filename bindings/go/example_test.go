package rift_test

import (
	"bytes"
	"encoding/gob"
	"errors"
	"fmt"
	"log"
	"math"

	"pyrift/rift"
)

func Example() {
	w := rift.NewParameter("w", []float32{0, 0})
	optimizer, err := rift.NewAdam([]rift.Parameter[float32]{w}, rift.LearningRate(0.05))
	if err != nil {
		log.Fatal(err)
	}
	defer optimizer.Close()

	for range 500 {
		if _, err := rift.MSE(w.Gradient, w.Value, []float32{3, -1}); err != nil {
			log.Fatal(err)
		}
		if _, err := optimizer.Step(); err != nil {
			log.Fatal(err)
		}
	}
	fmt.Printf("%.2f\n", w.Value)
	// Output: [3.00 -1.00]
}

// A bad gradient changes nothing.
func ExampleOptimizer_Step() {
	w := rift.NewParameter("w", []float64{1, 2})
	optimizer, err := rift.NewAdamW([]rift.Parameter[float64]{w})
	if err != nil {
		log.Fatal(err)
	}
	defer optimizer.Close()

	copy(w.Gradient, []float64{0.5, math.NaN()})
	if _, err := optimizer.Step(); errors.Is(err, rift.ErrNonFinite) {
		fmt.Println(err)
	}
	fmt.Println(w.Value)
	// Output:
	// rift: non-finite input: step 1: element 1 of the gradient of 'w' is nan
	// [1 2]
}

func ExampleInGroup() {
	parameters := []rift.Parameter[float32]{
		{Name: "w", Value: []float32{8}, Gradient: []float32{0}},
		{Name: "b", Value: []float32{8}, Gradient: []float32{0}, Group: "biases"},
	}
	optimizer, err := rift.NewAdamW(parameters, rift.LearningRate(0.5), rift.WeightDecay(0.25),
		rift.InGroup("biases", rift.WeightDecay(0)))
	if err != nil {
		log.Fatal(err)
	}
	defer optimizer.Close()

	if _, err := optimizer.Step(); err != nil {
		log.Fatal(err)
	}
	fmt.Println(parameters[0].Value, parameters[1].Value)
	// Output: [7] [8]
}

func ExampleState() {
	w := rift.NewParameter("w", []float32{0, 0})
	optimizer, err := rift.NewSGD([]rift.Parameter[float32]{w}, rift.Momentum(0.9))
	if err != nil {
		log.Fatal(err)
	}
	defer optimizer.Close()
	if _, err := optimizer.StepWith([][]float32{{3, 4}}, 1); err != nil {
		log.Fatal(err)
	}

	state, err := optimizer.State()
	if err != nil {
		log.Fatal(err)
	}
	var file bytes.Buffer
	if err := gob.NewEncoder(&file).Encode(state); err != nil {
		log.Fatal(err)
	}

	var saved rift.State
	if err := gob.NewDecoder(&file).Decode(&saved); err != nil {
		log.Fatal(err)
	}
	fmt.Println(saved, optimizer.LoadState(saved))
	// Output: map[momentum_buffer.w:[3 4] step:[1]] <nil>
}

func ExampleAccumulator() {
	accumulator := rift.NewAccumulator([]rift.Parameter[float32]{{Value: make([]float32, 1)}})
	for _, batch := range []struct{ gradient, rows float32 }{{8, 1}, {4, 3}} {
		if err := accumulator.Add([][]float32{{batch.gradient}}, float64(batch.rows)); err != nil {
			log.Fatal(err)
		}
	}
	fmt.Println(accumulator.Mean())
	// Output: [[5]] <nil>
}

func ExampleClipGradientNorm() {
	gradients := [][]float32{{6}, {8}}
	norm, err := rift.ClipGradientNorm(gradients, 5)
	fmt.Println(norm, gradients, err)
	// Output: 10 [[3] [4]] <nil>
}

// The gradient may replace the logits.
func ExampleCrossEntropy() {
	logits := []float32{
		0, 0,
		5, 1,
	}
	loss, err := rift.CrossEntropy(logits, logits, []int{1, -1}, 2, rift.IgnoreIndex(-1))
	fmt.Printf("%.4f %v %v\n", loss, logits, err)
	// Output: 0.6931 [0.5 -0.5 0 0] <nil>
}

func ExampleWarmupCosine() {
	schedule := rift.WarmupCosine{Peak: 0.1, WarmupSteps: 10, TotalSteps: 110}
	for _, step := range []int{5, 10, 60, 1000} {
		rate, err := schedule.Rate(step)
		if err != nil {
			log.Fatal(err)
		}
		fmt.Printf("%.2f ", rate)
	}
	// Output: 0.05 0.10 0.05 0.00
}
