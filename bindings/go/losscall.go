package rift

// #include "shim.h"
import "C"

import "slices"

// A LossOption changes a loss from its plain mean. A loss has a term per row or per element.
type LossOption struct {
	name   string
	losses []string // those that take it; nil for all
	apply  func(*lossCall)
}

// Sum makes a loss the sum of its terms.
func Sum() LossOption {
	return LossOption{apply: func(c *lossCall) { c.loss.reduction = C.RT_REDUCTION_SUM }}
}

// Terms makes a loss the sum of its terms, and writes each of them into dst.
func Terms[T Float](dst []T) LossOption {
	return LossOption{apply: func(c *lossCall) { c.loss.values = c.perTerm(floats(dst)) }}
}

// Upstream multiplies the gradient, and leaves the value alone.
func Upstream(factor float64) LossOption {
	return LossOption{apply: func(c *lossCall) { c.loss.upstream = C.double(factor) }}
}

// TermUpstreams makes a loss the sum of its terms, and multiplies each one's gradient by a factor.
func TermUpstreams[T Float](factors []T) LossOption {
	return LossOption{apply: func(c *lossCall) { c.loss.upstreams = c.perTerm(floats(factors)) }}
}

var crossEntropies = []string{"CrossEntropy", "SoftCrossEntropy"}

// IgnoreIndex is the class whose rows [CrossEntropy] leaves out. The default is -100.
func IgnoreIndex(class int) LossOption {
	return LossOption{"IgnoreIndex", []string{"CrossEntropy"},
		func(c *lossCall) { c.options.ignore_index = C.int64_t(class) }}
}

// LabelSmoothing spreads a share of each target of [CrossEntropy] or [SoftCrossEntropy] evenly over
// the classes.
func LabelSmoothing(share float64) LossOption {
	return LossOption{"LabelSmoothing", crossEntropies,
		func(c *lossCall) { c.options.label_smoothing = C.double(share) }}
}

// Softcap makes [CrossEntropy] or [SoftCrossEntropy] take the softmax of limit * tanh(logits /
// limit). The default, 0, is no cap.
func Softcap(limit float64) LossOption {
	return LossOption{"Softcap", crossEntropies,
		func(c *lossCall) { c.options.softcap = C.double(limit) }}
}

// Temperature divides the logits of [CrossEntropy] or [SoftCrossEntropy], after any [Softcap].
func Temperature(temperature float64) LossOption {
	return LossOption{"Temperature", crossEntropies,
		func(c *lossCall) { c.options.temperature = C.double(temperature) }}
}

// ZLoss adds weight * logsumexp(logits)^2 to each row of [CrossEntropy] or [SoftCrossEntropy] that
// is not ignored, after any [Softcap] and [Temperature]. It keeps the logits from drifting.
func ZLoss(weight float64) LossOption {
	return LossOption{"ZLoss", crossEntropies,
		func(c *lossCall) { c.options.z_loss = C.double(weight) }}
}

// Entropies makes [CrossEntropy] or [SoftCrossEntropy] the sum of its terms, and writes the entropy
// of each row's softmax into dst, or 0 for an ignored row.
func Entropies[T Float](dst []T) LossOption {
	return LossOption{"Entropies", crossEntropies,
		func(c *lossCall) { c.options.entropies = c.perTerm(floats(dst)) }}
}

// EntropyUpstreams makes [CrossEntropy] or [SoftCrossEntropy] the sum of its terms, and adds the
// gradient of each row's entropy times a factor.
func EntropyUpstreams[T Float](factors []T) LossOption {
	return LossOption{"EntropyUpstreams", crossEntropies,
		func(c *lossCall) { c.options.entropy_upstreams = c.perTerm(floats(factors)) }}
}

// ClassWeights gives [CrossEntropy] or [SoftCrossEntropy] a weight for each class.
func ClassWeights[T Float](weights []T) LossOption {
	return LossOption{"ClassWeights", crossEntropies,
		func(c *lossCall) { c.weights = c.pointerTo(floats(weights)) }}
}

// PositiveWeights weighs the positive term of [BinaryCrossEntropy]. They repeat along the elements:
// give one, or one for each column.
func PositiveWeights[T Float](weights []T) LossOption {
	return LossOption{"PositiveWeights", []string{"BinaryCrossEntropy"},
		func(c *lossCall) { c.weights = c.pointerTo(floats(weights)) }}
}

// lossCall collects what a loss hands to librift.
type lossCall struct {
	loan
	loss      *C.rt_loss
	inputs    []*C.rt_array
	weights   *C.rt_array
	options   *C.rt_cross_entropy_options
	isPerTerm bool
	value     *C.double
}

// required lends an array, with a nil slice as an empty one, so that it is refused for its length.
func (c *lossCall) required(array C.rt_array) C.rt_array {
	if array.data == nil {
		array = arrayOf([]float64{}, array.dtype)
	}
	return c.array(array)
}

// perTerm lends an array with an element for each term, which librift takes only without a reduction.
func (c *lossCall) perTerm(array C.rt_array) C.rt_array {
	c.isPerTerm = true
	return c.required(array)
}

// arrays are a loss's gradients, or its inputs. The first input gives the number of rows.
type arrays []C.rt_array

func evaluate(
	name string, gradients, inputs arrays, columns int, options []LossOption,
	call func(*lossCall) C.go_outcome,
) (float64, error) {
	size := int(inputs[0].size)
	rows := size / max(1, columns)
	if columns < 0 || rows*columns != size {
		return 0, refuse("%s cannot make rows of %d columns from %d elements", name, columns, size)
	}
	c := &lossCall{loss: new(C.rt_loss), options: new(C.rt_cross_entropy_options), value: new(C.double)}
	defer c.Unpin()
	if err := run(0, func() C.go_outcome { return C.go_loss_init(c.loss) }); err != nil {
		return 0, err
	}
	if err := check(C.go_cross_entropy_options_init(c.options)); err != nil {
		return 0, err
	}
	c.loss.rows, c.loss.columns = C.uint64_t(rows), C.uint64_t(columns)
	wanted := slices.ContainsFunc(gradients, func(g C.rt_array) bool { return g.data != nil })
	for i := 0; wanted && i < len(gradients); i++ {
		c.loss.gradients[i] = c.required(gradients[i])
	}
	for _, input := range inputs {
		lent := c.required(input)
		c.inputs = append(c.inputs, &lent)
	}
	for _, option := range options {
		if option.losses != nil && !slices.Contains(option.losses, name) {
			return 0, refuse("%s has no option %s", name, option.name)
		}
		if option.apply != nil {
			option.apply(c)
		}
	}
	if c.isPerTerm {
		c.loss.reduction = C.RT_REDUCTION_NONE
	}
	err := run(size, func() C.go_outcome { return call(c) })
	return float64(*c.value), err
}
