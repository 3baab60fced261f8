// Classify trains softmax regression to tell three clouds of points apart.
package main

import (
	"fmt"
	"log"
	"math/rand/v2"

	"pyrift/rift"
)

const rows, features, classes, steps = 300, 2, 3, 200

func main() {
	if err := train(); err != nil {
		log.Fatal(err)
	}
}

func clouds() (x [rows][features]float32, labels []int) {
	centres := [classes][features]float64{{0, 0}, {4, 0}, {0, 4}}
	random := rand.New(rand.NewPCG(1, 2))
	for row := range rows {
		labels = append(labels, row%classes)
		for f, centre := range centres[row%classes] {
			x[row][f] = float32(centre + 0.7*random.NormFloat64())
		}
	}
	return x, labels
}

func train() error {
	x, labels := clouds()
	w := rift.NewParameter("w", make([]float32, classes*features))
	b := rift.NewParameter("b", make([]float32, classes))
	b.Group = "biases"
	optimizer, err := rift.NewAdamW([]rift.Parameter[float32]{w, b},
		rift.InGroup("biases", rift.WeightDecay(0)))
	if err != nil {
		return err
	}
	defer optimizer.Close()
	schedule := rift.WarmupCosine{Peak: 0.2, WarmupSteps: 10, TotalSteps: steps}

	logits, slopes := make([]float32, rows*classes), make([]float32, rows*classes)
	for step := range steps + 1 {
		for i := range logits {
			row, class := i/classes, i%classes
			logits[i] = b.Value[class]
			for f := range features {
				logits[i] += w.Value[class*features+f] * x[row][f]
			}
		}
		loss, err := rift.CrossEntropy(slopes, logits, labels, classes)
		if err != nil {
			return err
		}
		if step%50 == 0 {
			fmt.Printf("step %3d: loss %.3f\n", step, loss)
		}
		for i, slope := range slopes {
			row, class := i/classes, i%classes
			b.Gradient[class] += slope
			for f := range features {
				w.Gradient[class*features+f] += slope * x[row][f]
			}
		}

		rate, err := schedule.Rate(step)
		if err != nil {
			return err
		}
		if err := optimizer.Set(rift.LearningRate(rate)); err != nil {
			return err
		}
		if _, err := optimizer.Step(); err != nil { // checks, clips, updates and zeroes the gradients
			return err
		}
	}
	return nil
}
