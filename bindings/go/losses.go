package rift

// #include "shim.h"
import "C"

import "unsafe"

// Classes are passed as they are, so an int has to be librift's int64.
var _ [unsafe.Sizeof(int(0)) - C.sizeof_int64_t]struct{}

// CrossEntropy is -log(softmax(logits)[target]) for each row of logits, which has a column for each
// class. Rows whose target is the [IgnoreIndex] give 0 and a zero gradient, and the mean is over
// the others. Any other target out of range is an error.
func CrossEntropy[T Float](
	gradient, logits []T, targets []int, classes int, options ...LossOption,
) (float64, error) {
	inputs := arrays{floats(logits), arrayOf(targets, C.RT_INT64)}
	return evaluate("CrossEntropy", arrays{floats(gradient)}, inputs, classes, options, crossEntropy)
}

// SoftCrossEntropy is [CrossEntropy] against a probability for each logit.
func SoftCrossEntropy[T Float](
	gradient, logits, targets []T, classes int, options ...LossOption,
) (float64, error) {
	inputs := arrays{floats(logits), floats(targets)}
	return evaluate("SoftCrossEntropy", arrays{floats(gradient)}, inputs, classes, options, crossEntropy)
}

func crossEntropy(c *lossCall) C.go_outcome {
	return C.go_loss_cross_entropy_with(c.loss, c.inputs[0], c.inputs[1], c.weights, c.options, c.value)
}

func elementwise[T Float](
	name string, gradient, input, targets []T, options []LossOption,
	call func(*lossCall) C.go_outcome,
) (float64, error) {
	inputs := arrays{floats(input), floats(targets)}
	return evaluate(name, arrays{floats(gradient)}, inputs, 1, options, call)
}

// BinaryCrossEntropy is -target*log(sigmoid(logit)) - (1-target)*log(sigmoid(-logit)) for each
// element.
func BinaryCrossEntropy[T Float](gradient, logits, targets []T, options ...LossOption) (float64, error) {
	return elementwise("BinaryCrossEntropy", gradient, logits, targets, options,
		func(c *lossCall) C.go_outcome {
			return C.go_loss_binary_cross_entropy(c.loss, c.inputs[0], c.inputs[1], c.weights, 1, c.value)
		})
}

// MSE is the squared error of each element.
func MSE[T Float](gradient, predictions, targets []T, options ...LossOption) (float64, error) {
	return elementwise("MSE", gradient, predictions, targets, options,
		func(c *lossCall) C.go_outcome {
			return C.go_loss_mse(c.loss, c.inputs[0], c.inputs[1], c.value)
		})
}

// MAE is the absolute error of each element.
func MAE[T Float](gradient, predictions, targets []T, options ...LossOption) (float64, error) {
	return elementwise("MAE", gradient, predictions, targets, options,
		func(c *lossCall) C.go_outcome {
			return C.go_loss_mae(c.loss, c.inputs[0], c.inputs[1], c.value)
		})
}

// Huber is half the squared error of each element, continued as a line beyond an error of delta.
func Huber[T Float](
	gradient, predictions, targets []T, delta float64, options ...LossOption,
) (float64, error) {
	return elementwise("Huber", gradient, predictions, targets, options,
		func(c *lossCall) C.go_outcome {
			return C.go_loss_huber(c.loss, c.inputs[0], c.inputs[1], C.double(delta), c.value)
		})
}

// Contrastive is d²/2 for a row that is similar and max(0, margin-d)²/2 for any other, where d is
// the distance between that row of a and of b.
func Contrastive[T Float](
	aGradient, bGradient, a, b []T, similar []bool, columns int, margin float64,
	options ...LossOption,
) (float64, error) {
	labels := make([]T, len(similar))
	for i, isSimilar := range similar {
		if isSimilar {
			labels[i] = 1
		}
	}
	return evaluate("Contrastive", arrays{floats(aGradient), floats(bGradient)},
		arrays{floats(a), floats(b), floats(labels)}, columns, options,
		func(c *lossCall) C.go_outcome {
			return C.go_loss_contrastive(c.loss, c.inputs[0], c.inputs[1], c.inputs[2],
				C.double(margin), c.value)
		})
}

// InfoNCE is the cross-entropy of each row of similarities/temperature against the diagonal. The
// matrix is square: the caller's product of queries and keys that come from [NormalizeRows].
func InfoNCE[T Float](
	gradient, similarities []T, columns int, temperature float64, options ...LossOption,
) (float64, error) {
	return evaluate("InfoNCE", arrays{floats(gradient)}, arrays{floats(similarities)}, columns, options,
		func(c *lossCall) C.go_outcome {
			return C.go_loss_info_nce(c.loss, c.inputs[0], C.double(temperature), c.value)
		})
}

// GaussianKL is the divergence of each row's diagonal Gaussian from the standard one:
// sum(mean² + exp(logVariance) - 1 - logVariance)/2.
func GaussianKL[T Float](
	meanGradient, logVarianceGradient, mean, logVariance []T, columns int, options ...LossOption,
) (float64, error) {
	return evaluate("GaussianKL", arrays{floats(meanGradient), floats(logVarianceGradient)},
		arrays{floats(mean), floats(logVariance)}, columns, options,
		func(c *lossCall) C.go_outcome {
			return C.go_loss_gaussian_kl(c.loss, c.inputs[0], c.inputs[1], c.value)
		})
}

// Reparameterize writes mean + exp(logVariance/2)*noise into sample.
func Reparameterize[T Float](sample, mean, logVariance, noise []T) error {
	_, err := evaluate("Reparameterize", nil,
		arrays{floats(mean), floats(logVariance), floats(noise), floats(sample)}, 1, nil,
		func(c *lossCall) C.go_outcome {
			return C.go_reparameterize(c.loss, c.inputs[0], c.inputs[1], c.inputs[2], c.inputs[3])
		})
	return err
}

// ReparameterizeBackward turns the gradient of a sample into those of its mean and log-variance.
func ReparameterizeBackward[T Float](
	meanGradient, logVarianceGradient, logVariance, noise, sampleGradient []T,
) error {
	_, err := evaluate("ReparameterizeBackward",
		arrays{floats(meanGradient), floats(logVarianceGradient)},
		arrays{floats(logVariance), floats(noise), floats(sampleGradient)}, 1, nil,
		func(c *lossCall) C.go_outcome {
			return C.go_reparameterize_backward(c.loss, c.inputs[0], c.inputs[1], c.inputs[2])
		})
	return err
}

// NormalizeRows writes row/sqrt(|row|² + 1e-12) into units, for each row.
func NormalizeRows[T Float](units, rows []T, columns int) error {
	_, err := evaluate("NormalizeRows", nil, arrays{floats(rows), floats(units)}, columns, nil,
		func(c *lossCall) C.go_outcome {
			return C.go_normalize_rows(c.loss, c.inputs[0], c.inputs[1])
		})
	return err
}

// NormalizeRowsBackward turns the gradient of the unit rows into that of the rows.
func NormalizeRowsBackward[T Float](gradient, rows, unitGradient []T, columns int) error {
	_, err := evaluate("NormalizeRowsBackward", arrays{floats(gradient)},
		arrays{floats(rows), floats(unitGradient)}, columns, nil,
		func(c *lossCall) C.go_outcome {
			return C.go_normalize_rows_backward(c.loss, c.inputs[0], c.inputs[1])
		})
	return err
}
