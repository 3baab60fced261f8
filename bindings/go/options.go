package rift

// #include "shim.h"
import "C"

// An Option configures a new [Optimizer]. Every [Hyperparameter] is one.
type Option interface{ apply(*settings) error }

// settings collects what a constructor hands to librift.
type settings struct {
	rule       string
	options    *C.rt_adam_options
	overrides  []C.rt_override
	groups     groupNumbers
	multiplier *multiplier
	loan
}

func (s *settings) override(group C.int64_t, h Hyperparameter) error {
	option, err := s.text("the option", h.name)
	if err != nil {
		return err
	}
	s.overrides = append(s.overrides,
		C.rt_override{group: C.uint64_t(group), option: option, value: C.double(h.value)})
	return nil
}

type groupNumbers map[string]C.int64_t

func (g groupNumbers) find(name string) (C.int64_t, error) {
	number, found := g[name]
	if !found {
		return 0, refuse("no parameter is in the group %q", name)
	}
	return number, nil
}

type optionFunc func(*settings) error

func (f optionFunc) apply(s *settings) error { return f(s) }

func setting(set func(*C.rt_adam_options)) Option {
	return optionFunc(func(s *settings) error {
		set(s.options)
		return nil
	})
}

// InGroup gives the parameters whose Group is name their own hyperparameters. A group has a
// [LearningRateScale] in place of a [LearningRate], and no [MaximumGradientNorm].
func InGroup(name string, hyperparameters ...Hyperparameter) Option {
	return optionFunc(func(s *settings) error {
		group, err := s.groups.find(name)
		if err != nil {
			return err
		}
		for _, h := range hyperparameters {
			if err := s.override(group, h); err != nil {
				return err
			}
		}
		return nil
	})
}

// SkipNonFinite makes a step that meets a non-finite gradient or an overflow report
// [StepStats.Skipped] and zero the parameters' gradients, rather than fail, up to
// [MaxConsecutiveSkips] times in a row.
func SkipNonFinite() Option {
	return setting(func(o *C.rt_adam_options) { o.on_nonfinite = C.RT_ON_NONFINITE_SKIP })
}

// Validation is how much a step checks before it writes.
type Validation int32

const (
	// ValidateAll is the default.
	ValidateAll Validation = C.RT_VALIDATION_FULL
	// ValidateGradients does not look for values that are already non-finite, which saves a read.
	ValidateGradients Validation = C.RT_VALIDATION_GRADIENTS
	// ValidateNone makes one pass, with no guarantee and no norm. It needs [NoClipping].
	ValidateNone Validation = C.RT_VALIDATION_NONE
)

// Validate sets how much a step checks.
func Validate(v Validation) Option {
	return setting(func(o *C.rt_adam_options) { o.validation = C.rt_validation(v) })
}

// PagedState holds the state in pages of so many elements, so that no allocation is as large as a
// big parameter. It changes no result. 4096 is a good size.
func PagedState(pageSize int) Option {
	return optionFunc(func(s *settings) error {
		if pageSize < 1 {
			return refuse("the page size is %d; it must be at least 1", pageSize)
		}
		s.options.state_storage, s.options.page_size = C.RT_STATE_PAGED, C.uint64_t(pageSize)
		return nil
	})
}

// Precision is how the state is stored. The arithmetic is the same for all.
type Precision int32

const (
	// FullPrecision, the default, is the parameters' own type.
	FullPrecision Precision = C.RT_PRECISION_FLOAT32
	// BFloat16 takes two bytes per element and slot.
	BFloat16 Precision = C.RT_PRECISION_BFLOAT16
	// Int8 takes one byte per element and slot, and two per block.
	Int8 Precision = C.RT_PRECISION_INT8
)

// BlockSize is the elements per block of [Int8] state, whose page size must be a multiple of it.
const BlockSize = C.RT_BLOCK_SIZE

// StatePrecision sets how the state is stored. Compact state is rounded at random, by [Seed].
func StatePrecision(p Precision) Option {
	return setting(func(o *C.rt_adam_options) { o.state_precision = C.rt_state_precision(p) })
}

// Seed, 0 by default, fixes the rounding of compact state.
func Seed(seed uint64) Option {
	return setting(func(o *C.rt_adam_options) { o.seed = C.uint64_t(seed) })
}

// SpillState keeps the state in a mapped file in the directory, which is gone when the process is.
func SpillState(directory string) Option {
	return optionFunc(func(s *settings) (err error) {
		s.options.state_spill, err = s.text("the directory", directory)
		return err
	})
}
