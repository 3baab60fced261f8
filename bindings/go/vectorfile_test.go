package rift_test

import (
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"

	"pyrift/rift"
)

// A vector is one case of vectors.txt, whose first lines describe the format.
type vector struct {
	kind, function, title string
	fields                map[string][]float64
}

var vectors = sync.OnceValue(func() (all []vector) {
	for line := range strings.Lines(string(must(os.ReadFile("../../tests/reference/vectors.txt")))) {
		switch tokens := strings.Fields(line); {
		case len(tokens) == 0 || line[0] == '#':
		case tokens[0] == "case":
			all = append(all, vector{tokens[1], tokens[2], tokens[3], map[string][]float64{}})
		default:
			fields := all[len(all)-1].fields
			for _, token := range tokens[1:] {
				fields[tokens[0]] = append(fields[tokens[0]], must(strconv.ParseFloat(token, 64)))
			}
		}
	}
	return all
})

// A trial is a vector in one float type.
type trial[T rift.Float] struct {
	*testing.T
	vector
	relative, absolute float64
}

func runVectors[T rift.Float](t *testing.T) {
	runners := map[string]func(trial[T]){
		"optimizer": trial[T].optimizer, "gradients": trial[T].gradients,
		"schedule": trial[T].schedule, "loss": trial[T].loss, "transform": trial[T].transform,
	}
	var tolerance map[string][]float64
	for _, v := range vectors() {
		if v.kind != "tolerance" {
			t.Run(v.kind+"/"+v.function+"/"+v.title, func(t *testing.T) {
				runners[v.kind](trial[T]{t, v, tolerance["relative"][0], tolerance["absolute"][0]})
			})
		} else if v.function == fmt.Sprintf("%T", T(0)) {
			tolerance = v.fields
		}
	}
	if tolerance == nil {
		t.Fatal("there are no vectors")
	}
}

func TestVectorsFloat32(t *testing.T) { runVectors[float32](t) }
func TestVectorsFloat64(t *testing.T) { runVectors[float64](t) }

func convert[To, From rift.Float | ~int | ~int64](numbers []From) (converted []To) {
	for _, x := range numbers {
		converted = append(converted, To(x))
	}
	return converted
}

func (c trial[T]) has(key string) bool       { return c.fields[key] != nil }
func (c trial[T]) number(key string) float64 { return c.fields[key][0] }
func (c trial[T]) count(key string) int      { return int(c.number(key)) }
func (c trial[T]) array(key string) []T      { return convert[T](c.fields[key]) }
func (c trial[T]) pair(prefix string) [][]T {
	return [][]T{c.array(prefix + "w"), c.array(prefix + "b")}
}

// like makes room for a result, or gives nil if there is none of that name.
func (c trial[T]) like(key string) []T {
	if !c.has(key) {
		return nil
	}
	return make([]T, len(c.fields[key]))
}

func (c trial[T]) under(prefix string) (names []string) {
	for key := range c.fields {
		if name, found := strings.CutPrefix(key, prefix); found {
			names = append(names, name)
		}
	}
	return names
}

func (c trial[T]) check(key string, got ...float64) {
	c.Helper()
	want := c.fields[key]
	if len(got) != len(want) {
		c.Fatalf("%s is %v, want %v", key, got, want)
	}
	for i := range want {
		if !(math.Abs(got[i]-want[i]) <= c.relative*math.Abs(want[i])+c.absolute) {
			c.Errorf("%s[%d] is %v, want %v", key, i, got[i], want[i])
		}
	}
}

func (c trial[T]) checkArray(key string, got []T) {
	c.Helper()
	c.check(key, convert[float64](got)...)
}

func (c trial[T]) checkPair(prefix string, got [][]T) {
	c.Helper()
	c.checkArray(prefix+"w", got[0])
	c.checkArray(prefix+"b", got[1])
}
