// Steptimer times AdamW's step for the benchmarks. Its arguments are the tensors' element counts.
// For each count N on standard input it takes N steps and prints their median, in nanoseconds.
package main

import (
	"bufio"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"pyrift/rift"
)

func count(text string, least int) int {
	n, err := strconv.Atoi(strings.TrimSpace(text))
	if err != nil || n < least {
		log.Fatalf("%q is not a count of at least %d", text, least)
	}
	return n
}

func random(size int) []float32 {
	numbers := make([]float32, size)
	for i := range numbers {
		numbers[i] = float32(rand.NormFloat64())
	}
	return numbers
}

func main() {
	var parameters []rift.Parameter[float32]
	var saved [][]float32
	for _, argument := range os.Args[1:] {
		size := count(argument, 0)
		parameters = append(parameters, rift.NewParameter("", random(size)))
		saved = append(saved, random(size))
	}
	optimizer, err := rift.NewAdamW(parameters)
	if err != nil {
		log.Fatal(err)
	}
	defer optimizer.Close()

	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		times := make([]time.Duration, count(lines.Text(), 1))
		for step := range times {
			for i, p := range parameters {
				copy(p.Gradient, saved[i])
			}
			start := time.Now()
			_, err := optimizer.Step()
			times[step] = time.Since(start)
			if err != nil {
				log.Fatal(err)
			}
		}
		slices.Sort(times)
		fmt.Println(times[len(times)/2].Nanoseconds())
	}
}
