package rift

// #include "shim.h"
import "C"

import (
	"cmp"
	"runtime"
	"strconv"
	"sync"
	"unsafe"
)

// A Parameter is a tensor to train. Value and Gradient list their elements in the same order.
type Parameter[T Element] struct {
	// Name appears in errors and in the keys of a [State]. The default is the parameter's index.
	Name string
	// Value is updated in place.
	Value []T
	// Gradient is read and then zeroed by [Optimizer.Step], which leaves the parameter alone if it
	// is nil.
	Gradient []T
	// Group names the parameters that share the hyperparameters of an [InGroup].
	Group string
	// Shape is row-major, and nil for a vector. Only rules that work on matrices, such as Muon, read it.
	Shape []int
}

// NewParameter returns a parameter over value, which it does not copy, with a gradient of zeros.
func NewParameter[T Element](name string, value []T) Parameter[T] {
	return Parameter[T]{Name: name, Value: value, Gradient: make([]T, len(value))}
}

// An Optimizer updates a fixed list of parameters. It borrows their slices until [Optimizer.Close],
// and the caller reads and writes them between calls. Goroutines may share one: calls take turns.
type Optimizer[T Element] struct {
	handle *handle
}

// A handle is shared by an Optimizer and its copies. Once the last of them is unreachable, so is
// the handle, and what it points at is released.
type handle struct{ native *native }

type native struct {
	turn   sync.Mutex
	adam   *C.rt_adam // nil once closed
	bound  *loan      // the values and gradients
	size   int        // elements in the values
	sizes  []int      // in each
	names  []string
	groups groupNumbers

	multiplier *multiplier // nil without [Products]

	// The call of Step with its argument and result, kept here so that a step allocates nothing.
	step  func() C.go_outcome
	scale C.double
	stats C.rt_step_stats
}

// New returns an optimizer with a rule that is chosen by name, out of [Rules]. Each rule also has a
// constructor of its own, such as [NewAdamW].
//
// It refuses an empty list, a repeated name, a gradient of another length, slices that overlap or
// are not finite, and options out of range.
func New[T Element](rule string, parameters []Parameter[T], options ...Option) (*Optimizer[T], error) {
	var list *C.rt_parameter_list
	if err := run(0, func() C.go_outcome { return C.go_parameter_list_create(&list) }); err != nil {
		return nil, err
	}
	defer C.rt_parameter_list_release(list)

	n := &native{bound: new(loan), groups: groupNumbers{}}
	var err error
	for i := 0; i < len(parameters) && err == nil; i++ {
		p := parameters[i]
		err = n.add(list, cmp.Or(p.Name, strconv.Itoa(i)), p.Group, p.Shape, floats(p.Value), floats(p.Gradient))
	}
	if err == nil {
		err = n.create(list, rule, options)
	}
	if err != nil {
		n.bound.Unpin()
		return nil, err
	}
	h := &handle{n}
	// The runtime panics if it collects a Pinner that still holds something.
	runtime.AddCleanup(h, func(n *native) { _ = n.use((*native).release) }, n)
	return &Optimizer[T]{h}, nil
}

func (n *native) add(list *C.rt_parameter_list, name, group string, shape []int, value, gradient C.rt_array) error {
	var l loan
	defer l.Unpin()
	text, err := l.text("the name", name)
	if err != nil {
		return err
	}
	if _, known := n.groups[group]; !known {
		n.groups[group] = C.int64_t(len(n.groups))
	}
	n.names = append(n.names, name)
	n.sizes = append(n.sizes, int(value.size))
	n.size += int(value.size)
	lengths := make([]C.uint64_t, len(shape)+1)
	for axis, length := range shape {
		lengths[axis] = C.uint64_t(length)
	}
	l.Pin(&lengths[0])
	parameter := &C.rt_parameter{
		struct_size: C.sizeof_rt_parameter,
		name:        text,
		value:       n.bound.array(value),
		gradient:    n.bound.array(gradient),
		group:       C.uint64_t(n.groups[group]),
		rank:        C.uint64_t(len(shape)),
		shape:       &lengths[0],
	}
	return check(C.go_parameter_list_add(list, parameter))
}

func (n *native) create(list *C.rt_parameter_list, rule string, options []Option) error {
	s := &settings{rule: rule, options: new(C.rt_adam_options), groups: n.groups}
	defer s.Unpin()
	ruleName, err := s.text("the rule", rule)
	if err != nil {
		return err
	}
	if err := check(C.go_rule_options_init(s.options, ruleName)); err != nil {
		return err
	}
	for i, option := range options {
		if option == nil {
			return refuse("option %d is nil", i)
		}
		if err := option.apply(s); err != nil {
			return err
		}
	}
	s.options.group_count = C.uint64_t(max(1, len(n.groups)))
	s.options.overrides = unsafe.SliceData(s.overrides)
	s.options.override_count = C.uint64_t(len(s.overrides))
	s.Pin(s.options.overrides)

	n.stats.struct_size = C.sizeof_rt_step_stats
	n.step = func() C.go_outcome { return C.go_adam_step(n.adam, n.scale, &n.stats) }
	err = run(n.bound.elements, func() C.go_outcome {
		return C.go_adam_create(list, s.options, &n.adam)
	})
	if err == nil && s.multiplier != nil {
		n.multiplier = s.multiplier
		if err = n.multiplier.attach(n.adam); err != nil {
			_ = n.release()
		}
	}
	return err
}

// use gives f its turn with an optimizer that is open, and stays so meanwhile.
func (o *Optimizer[T]) use(f func(*native) error) error {
	if o == nil || o.handle == nil {
		return ErrClosed
	}
	defer runtime.KeepAlive(o.handle)
	return o.handle.native.use(f)
}

func (n *native) use(f func(*native) error) error {
	n.turn.Lock()
	defer n.turn.Unlock()
	if n.adam == nil {
		return ErrClosed
	}
	return f(n)
}

// Close frees the state and lets go of the slices, after any call that is under way. Every later
// call returns [ErrClosed]. The garbage collector closes an optimizer that is dropped, but in its
// own time: it does not know how large the state is.
func (o *Optimizer[T]) Close() error { return o.use((*native).release) }

func (n *native) release() error {
	err := check(C.go_adam_release(n.adam))
	n.adam = nil
	if n.multiplier != nil {
		n.multiplier.handle.Delete()
	}
	n.bound.Unpin()
	return err
}

// Rebind points the parameters at other slices, given in their order and of the same lengths.
// A nil gradient makes [Optimizer.Step] leave that parameter alone.
func (o *Optimizer[T]) Rebind(values, gradients [][]T) error {
	return o.use(func(n *native) error {
		if len(values) != len(gradients) {
			return refuse("there are %d values and %d gradients", len(values), len(gradients))
		}
		l := new(loan)
		valueTable, gradientTable := lendAll(l, values), lendAll(l, gradients)
		err := check(C.go_adam_rebind(n.adam, valueTable, gradientTable, C.uint64_t(len(values))))
		if err == nil {
			l, n.bound = n.bound, l
		}
		l.Unpin()
		return err
	})
}
