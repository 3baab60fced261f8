package rift_test

import (
	"regexp"
	"slices"
	"testing"

	"pyrift/rift"
)

func TestTheLibrarySaysWhatItIs(t *testing.T) {
	if version := rift.Version(); !regexp.MustCompile(`^\d+\.\d+\.\d+`).MatchString(version) {
		t.Errorf("the version is %q", version)
	}
	if name := must(rift.InstructionSet()); !slices.Contains([]string{"baseline", "avx2", "avx512"}, name) {
		t.Errorf("the instruction set is %q", name)
	}
}
