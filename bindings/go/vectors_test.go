package rift_test

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"pyrift/rift"
)

// hyperparameter uses the typed function if that is listed here, and else the name.
func hyperparameter(name string, x float64) rift.Hyperparameter {
	return cmp.Or(map[string]rift.Hyperparameter{
		"learning_rate": rift.LearningRate(x), "learning_rate_scale": rift.LearningRateScale(x),
		"weight_decay": rift.WeightDecay(x), "maximum_gradient_norm": rift.MaximumGradientNorm(x),
		"beta1": rift.Beta1(x), "beta2": rift.Beta2(x), "epsilon": rift.Epsilon(x),
		"momentum": rift.Momentum(x), "dampening": rift.Dampening(x), "alpha": rift.Alpha(x),
		"maximize": rift.Maximize(x != 0), "amsgrad": rift.AMSGrad(x != 0),
		"nesterov": rift.Nesterov(x != 0), "centered": rift.Centered(x != 0),
	}[name], rift.Named(name, x))
}

func (c trial[T]) optimizer() {
	c.train(func(o *rift.Optimizer[T], _, gradients [][]T, scale float64) (rift.StepStats, error) {
		return o.StepWith(gradients, scale)
	})
	c.train(func(o *rift.Optimizer[T], values, gradients [][]T, scale float64) (rift.StepStats, error) {
		succeed(o.Rebind(values, gradients))
		return o.StepScaled(scale)
	}, rift.PagedState(2))
}

func (c trial[T]) train(
	step func(o *rift.Optimizer[T], values, gradients [][]T, scale float64) (rift.StepStats, error),
	options ...rift.Option,
) {
	for _, name := range c.under("option.") {
		options = append(options, hyperparameter(name, c.number("option."+name)))
	}
	for _, name := range c.under("override.") {
		options = append(options, rift.InGroup("second", hyperparameter(name, c.number("override."+name))))
	}
	rules := rift.Rules()
	rule := rules[slices.IndexFunc(rules, func(rule string) bool { return strings.EqualFold(rule, c.function) })]
	values := c.pair("value.")
	o := must(rift.New(rule, []rift.Parameter[T]{
		{Name: "w", Value: values[0]},
		{Name: "b", Value: values[1], Group: "second"},
	}, options...))
	defer o.Close()

	for n := 1; n <= c.count("steps"); n++ {
		at := fmt.Sprint(n, ".")
		stats, err := step(o, values, c.pair(at+"gradient."), c.number("gradient_scale"))
		if c.count(at+"refused") == 1 {
			wantError(c.T, err, rift.ErrNonFinite, "nan")
		} else {
			succeed(err)
			c.check(at+"norm", stats.GradientNorm)
			c.check(at+"clip_scale", stats.ClipScale)
		}
		c.checkPair(at+"value.", values)
	}
	state := must(o.State())
	wantEqual(c.T, len(state), len(c.under("state.")))
	for key, entry := range state {
		if counts, isCount := entry.([]int64); isCount {
			entry = convert[T](counts)
		}
		c.checkArray("state."+key, entry.([]T))
	}
}

func (c trial[T]) gradients() {
	gradients := c.pair("")
	switch c.function {
	case "clip_norm":
		c.check("norm", must(rift.GlobalGradientNorm(gradients)))
		c.check("norm", must(rift.ClipGradientNorm(gradients, c.number("maximum"))))
	case "clip_value":
		succeed(rift.ClipGradientValue(gradients, c.number("limit")))
	case "accumulate":
		a := rift.NewAccumulator([]rift.Parameter[T]{{Value: c.like("1.w")}, {Value: c.like("1.b")}})
		for n := 1; n <= c.count("batches"); n++ {
			succeed(a.Add(c.pair(fmt.Sprint(n, ".")), c.number(fmt.Sprint(n, ".weight"))))
		}
		gradients = must(a.Mean())
	}
	c.checkPair("result.", gradients)
}

func (c trial[T]) schedule() {
	var schedule rift.Schedule
	switch c.function {
	case "linear_warmup":
		schedule = rift.LinearWarmup{Peak: c.number("peak"), WarmupSteps: c.count("warmup_steps")}
	case "warmup_cosine":
		schedule = rift.WarmupCosine{Peak: c.number("peak"), Final: c.number("final"),
			WarmupSteps: c.count("warmup_steps"), TotalSteps: c.count("total_steps")}
	case "warmup_stable_decay":
		schedule = rift.WarmupStableDecay{Peak: c.number("peak"), Final: c.number("final"),
			WarmupSteps: c.count("warmup_steps"), DecaySteps: c.count("decay_steps"),
			TotalSteps: c.count("total_steps")}
	case "one_cycle":
		cycle := rift.NewOneCycle(c.number("peak"), c.count("total_steps"))
		cycle.FinalDivisor = c.number("final_divisor") // the vector's others are the defaults
		schedule = cycle
	case "step_decay":
		schedule = rift.StepDecay{
			Initial: c.number("initial"), Factor: c.number("factor"), Every: c.count("every")}
	case "exponential_decay":
		schedule = rift.ExponentialDecay{
			Initial: c.number("initial"), Factor: c.number("factor"), Every: c.count("every")}
	}
	var rates []float64
	for _, step := range c.fields["step"] {
		rates = append(rates, must(schedule.Rate(int(step))))
	}
	c.check("rate", rates...)
}

func (c trial[T]) loss() {
	first, second := c.like("gradient.0"), c.like("gradient.1")
	checkGradients := func() {
		c.checkArray("gradient.0", first)
		c.checkArray("gradient.1", second)
		clear(first)
		clear(second)
	}
	c.check("result.mean", must(c.evaluate(first, second, rift.Upstream(c.number("upstream")))))
	checkGradients()
	c.check("result.sum", must(c.evaluate(nil, nil, rift.Sum())))

	// With the share that the mean gives each term, the terms have the mean's gradient.
	terms := c.like("result.terms")
	share := c.number("upstream") * c.number("result.mean") / c.number("result.sum")
	shares := rift.TermUpstreams(slices.Repeat([]T{T(share)}, len(terms)))
	c.check("result.sum", must(c.evaluate(first, second, rift.Terms(terms), shares)))
	c.checkArray("result.terms", terms)
	checkGradients()
}

func (c trial[T]) evaluate(first, second []T, options ...rift.LossOption) (float64, error) {
	columns, targets := c.count("columns"), c.array("targets")
	switch c.function {
	case "cross_entropy":
		options = append(options, rift.LabelSmoothing(c.number("label_smoothing")),
			rift.ClassWeights(c.array("class_weights")))
		if targets != nil {
			return rift.SoftCrossEntropy(first, c.array("logits"), targets, columns, options...)
		}
		options = append(options, rift.IgnoreIndex(c.count("ignore_index")))
		return rift.CrossEntropy(first, c.array("logits"), convert[int](c.fields["classes"]), columns, options...)
	case "binary_cross_entropy":
		weights := c.array("positive_weight")
		if c.has("positive_weights") {
			weights = c.array("positive_weights")
		}
		options = append(options, rift.PositiveWeights(weights))
		return rift.BinaryCrossEntropy(first, c.array("logits"), targets, options...)
	case "mse":
		return rift.MSE(first, c.array("predictions"), targets, options...)
	case "mae":
		return rift.MAE(first, c.array("predictions"), targets, options...)
	case "huber":
		return rift.Huber(first, c.array("predictions"), targets, c.number("delta"), options...)
	case "contrastive":
		var similar []bool
		for _, flag := range c.fields["similar"] {
			similar = append(similar, flag == 1)
		}
		return rift.Contrastive(first, second, c.array("a"), c.array("b"), similar, columns,
			c.number("margin"), options...)
	case "info_nce":
		return rift.InfoNCE(first, c.array("similarities"), columns, c.number("temperature"), options...)
	case "gaussian_kl":
		return rift.GaussianKL(first, second, c.array("mean"), c.array("log_variance"), columns, options...)
	}
	return 0, fmt.Errorf("there is no loss %s", c.function)
}

func (c trial[T]) transform() {
	result, first, second := c.like("gradient.0"), c.like("gradient.0"), c.like("gradient.1")
	switch c.function {
	case "reparameterize":
		logVariance, noise := c.array("log_variance"), c.array("noise")
		succeed(rift.Reparameterize(result, c.array("mean"), logVariance, noise))
		c.checkArray("sample", result)
		succeed(rift.ReparameterizeBackward(first, second, logVariance, noise, c.array("sample_gradient")))
	case "normalize_rows":
		rows, columns := c.array("input"), c.count("columns")
		succeed(rift.NormalizeRows(result, rows, columns))
		c.checkArray("units", result)
		succeed(rift.NormalizeRowsBackward(first, rows, c.array("unit_gradient"), columns))
	}
	c.checkArray("gradient.0", first)
	c.checkArray("gradient.1", second)
}
