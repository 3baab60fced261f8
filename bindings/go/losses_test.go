package rift_test

import (
	"math"
	"slices"
	"testing"

	"pyrift/rift"
)

// adjustedRow follows the definitions, for class 1 and the options of the test below.
func adjustedRow(logits []float64) (term, entropy float64) {
	adjusted, sum := make([]float64, len(logits)), 0.0
	for i, logit := range logits {
		adjusted[i] = 2 * math.Tanh(logit/2) / 0.5
		sum += math.Exp(adjusted[i])
	}
	logSum := math.Log(sum)
	for _, x := range adjusted {
		entropy += math.Exp(x-logSum) * (logSum - x)
	}
	return logSum - adjusted[1] + 0.1*logSum*logSum, entropy
}

func TestCrossEntropyHasACapATemperatureAZLossAndEntropies(t *testing.T) {
	wantNear := func(got, want float64) {
		t.Helper()
		if !(math.Abs(got-want) < 1e-7) {
			t.Errorf("got %v, want %v", got, want)
		}
	}
	logits, gradient, entropies := []float64{3, -1, 0.5}, make([]float64, 3), []float64{0}
	options := []rift.LossOption{rift.Softcap(2), rift.Temperature(0.5), rift.ZLoss(0.1)}
	term, entropy := adjustedRow(logits)
	wantNear(must(rift.SoftCrossEntropy(nil, logits, []float64{0, 1, 0}, 3, options...)), term)

	options = append(options, rift.Entropies(entropies), rift.EntropyUpstreams([]float64{-0.25}))
	wantNear(must(rift.CrossEntropy(gradient, logits, []int{1}, 3, options...)), term)
	wantNear(entropies[0], entropy)
	for i, slope := range gradient {
		objective := func(nudge float64) float64 {
			nudged := slices.Clone(logits)
			nudged[i] += nudge
			term, entropy := adjustedRow(nudged)
			return term - 0.25*entropy
		}
		wantNear(slope, (objective(1e-6)-objective(-1e-6))/2e-6)
	}

	for text, option := range map[string]rift.LossOption{
		"softcap": rift.Softcap(-1), "temperature": rift.Temperature(0), "z_loss": rift.ZLoss(math.NaN()),
		"has 0 elements": rift.Entropies[float64](nil),
	} {
		wantRefusal(t, errorOf(rift.CrossEntropy(nil, logits, []int{1}, 3, option)), text)
	}
	wantRefusal(t, errorOf(rift.MSE(nil, logits, logits, rift.ZLoss(1))), "MSE has no option ZLoss")
}
