"""Writes the typed rules and options of the Rust crate and the Go package: make_rules.py [FOLDER].

They are what the installed librift says of itself. FOLDER stands in for `bindings`.
"""

import math
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pyrift._ffi.native import check, decode, lib, new_struct, query

RUST = Path("rust", "src", "rules.rs")
GO = Path("go", "rules.go")

# Only for the documentation. An option that is not here is described by its range and defaults.
MEANINGS = {
    "learning_rate": "the size of a step; read from a group, it includes the group's scale",
    "learning_rate_scale": "a group's rate over the optimizer's, a ratio that a schedule keeps",
    "maximize": "steps up the gradient instead of down",
    "maximum_gradient_norm": "the L2 norm to which all gradients together are clipped",
    "ema_decay": "the decay of a moving average of the values, which 0 turns off",
    "beta1": "the weight of the first moment against the new gradient",
    "beta2": "the decay of the second moment, or of Lion's only one",
    "epsilon": "added to the denominator, or for Muon the least that it can be",
    "amsgrad": "divides by the largest second moment so far",
    "dampening": "the share of each gradient that the momentum leaves out",
    "nesterov": "looks ahead, for which SGD needs a momentum and no dampening",
    "alpha": "the decay of the mean square",
    "centered": "divides by the gradient's standard deviation",
    "warmup_steps": "the steps over which the rate rises from 0",
    "r": "the power of the step count in the weights of Schedule-Free's average",
    "weight_lr_power": "the power of the rate in the weights of Schedule-Free's average",
    "match_rms_adamw": "scales Muon's update to the usual size of AdamW's, so that its rate suits",
    "stacked": "takes the last two axes for a matrix, and the others for a stack of them",
    "outputs_last": "takes a matrix's last axis for its rows, and not its first",
    "iterations": "the steps of the Newton-Schulz iteration",
    "polar_express": "gives each of those steps its own coefficients, in place of the three",
    "coefficient_a": "the coefficient of x in the iteration's polynomial",
    "coefficient_b": "the coefficient of the cube",
    "coefficient_c": "the coefficient of the fifth power",
    "beta2_decay": "the power of the step count that gives a new square's weight in the mean",
    "epsilon1": "the least that a denominator can be; when off, the value type's machine epsilon",
    "epsilon2": "the least size that a tensor counts as having, since its step is relative to that",
    "update_threshold": "the root mean square to which a tensor's direction is clipped",
}
GO_SPELLINGS = {
    "match_rms_adamw": "MatchRMSAdamW",
    "amsgrad": "AMSGrad",
    "ema_decay": "EMADecay",
    "weight_lr_power": "WeightLRPower",
}
RUST_SPELLINGS = {"AdamWScheduleFree": "adamw_schedule_free"}


@dataclass
class Option:
    """The options of one name, in all the rules that have it."""

    name: str
    by_rule: dict[str, Any] = field(default_factory=dict)  # of rt_option_info

    @property
    def kind(self) -> str:
        if all(info.is_flag for info in self.by_rule.values()):
            return "flag"
        return "limit" if all(math.isinf(i.most) for i in self.by_rule.values()) else "number"

    @property
    def is_for_optimizer(self) -> bool:
        return any(info.is_for_optimizer for info in self.by_rule.values())

    def description(self, rules: list["Rule"]) -> str:
        """One sentence per range and default, which names the rules that share them."""
        sharers: dict[str, list[str]] = {}
        for rule, info in self.by_rule.items():
            values = "" if info.is_flag else f"{decode(info.range)}, and "
            sharers.setdefault(f"{values}{default_of(info)} by default", []).append(rule)
        sentences = [MEANINGS[self.name]] if self.name in MEANINGS else []
        for words, names in sharers.items():
            sentences.append(
                f"{'every rule' if len(names) == len(rules) else listed(names)}: {words}"
            )
        if not self.is_for_optimizer:
            sentences.append("only a group can be given it")
        if not any(info.is_for_groups for info in self.by_rule.values()):
            sentences.append("a group cannot have its own")
        return " ".join(f"{sentence[0].upper()}{sentence[1:]}." for sentence in sentences)


@dataclass
class Rule:
    name: str
    decouples_decay: bool
    options: dict[str, Any]  # of rt_option_info
    slots: list[str]

    def description(self) -> str:
        defaults = [
            f"{name} {default_of(info)}"
            for name, info in self.options.items()
            if info.is_for_optimizer and 0 < abs(info.default_value) < math.inf
        ]
        return (
            f"{self.name}, whose weight decay "
            f"{'acts on the values alone' if self.decouples_decay else 'reaches its state'}. "
            f"It starts with {listed(defaults)}, and its other options at 0 or off. "
            f"Its state is made of {listed(self.slots) or 'nothing'}, as the options need."
        )


def listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def default_of(info: Any) -> str:
    if info.is_flag or math.isinf(info.default_value):
        return "on" if info.default_value == 1 else "off"
    return f"{info.default_value:g}".replace("e-0", "e-")


def described(kind: str, *arguments: int) -> Any:
    info = new_struct(f"rt_{kind}_info")
    check(getattr(lib, f"rt_describe_{kind}")(*arguments, info))
    return info


def rules_of_librift() -> Iterator[Rule]:
    for rule in range(query("int32_t", lib.rt_rule_count)):
        info = described("rule", rule)
        options = [described("option", rule, i) for i in range(info.option_count)]
        slots = [decode(described("slot", rule, i).name) for i in range(info.slot_count)]
        by_name = {decode(option.name): option for option in options}
        yield Rule(decode(info.name), bool(info.decouples_decay), by_name, slots)


def options_of(rules: list[Rule]) -> list[Option]:
    options: dict[str, Option] = {}
    for rule in rules:
        for name, info in rule.options.items():
            options.setdefault(name, Option(name)).by_rule[rule.name] = info
    return list(options.values())


def comment(marker: str, text: str) -> str:
    return textwrap.fill(text, 96, initial_indent=f"{marker} ", subsequent_indent=f"{marker} ")


def quoted(words: Any) -> str:
    return ", ".join(f'"{word}"' for word in words)


def rust_source(rules: list[Rule]) -> Iterator[str]:
    types = {"flag": "bool", "number": "f64", "limit": "Option<f64>"}
    options = options_of(rules)
    yield "//! The rules and their options.\n"
    yield "// Generated from librift by bindings/make_rules.py. Do not edit.\n"
    yield "use crate::Options;\n"
    yield "/// The names of the rules, for [`Options::for_rule`]."
    yield f"pub const RULES: &[&str] = &[{quoted(rule.name for rule in rules)}];\n"
    yield "impl Options {"
    for rule in rules:
        yield comment("///", rule.description())
        function = RUST_SPELLINGS.get(rule.name, rule.name.lower())
        yield f'pub fn {function}() -> Self {{ Self::for_rule("{rule.name}") }}\n'
    for option in options:
        if option.is_for_optimizer:
            taken, value = types[option.kind], "value"
            if option.kind == "limit":
                taken, value = f"impl Into<{taken}>", "value.into()"
            yield comment("///", option.description(rules))
            yield f"pub fn {option.name}(self, value: {taken}) -> Self {{"
            yield f"self.with(settings::{option.name.upper()}, {value}) }}\n"
    yield "}\n"
    yield "pub(crate) mod settings {"
    yield "use crate::setting::{Setting, flag, limit, number};\n"
    for option in options:
        only = f".only_in(&[{quoted(option.by_rule)}])" * (len(option.by_rule) < len(rules))
        yield comment("///", option.description(rules))
        yield f"pub const {option.name.upper()}: Setting<{types[option.kind]}> ="
        yield f'{option.kind}(c"{option.name}"){only};'
    yield "}"


def go_source(rules: list[Rule]) -> Iterator[str]:
    options = options_of(rules)
    yield "// Code generated from librift by bindings/make_rules.py. DO NOT EDIT.\n"
    yield "package rift\n"
    yield "// Rules returns the names of the rules, for [New]."
    yield f"func Rules() []string {{ return []string{{{quoted(rule.name for rule in rules)}}} }}\n"
    for rule in rules:
        yield comment("//", f"New{rule.name} is [New] for {rule.description()}")
        yield f"func New{rule.name}[T Element](parameters []Parameter[T], options ...Option) " + (
            f'(*Optimizer[T], error) {{\nreturn New("{rule.name}", parameters, options...)\n}}\n'
        )
    for option in options:
        name = GO_SPELLINGS.get(option.name, option.name.title().replace("_", ""))
        taken, made = ("on bool", "flag") if option.kind == "flag" else ("value float64", "Named")
        yield comment("//", f'{name} sets "{option.name}". {option.description(rules)}')
        yield f"func {name}({taken}) Hyperparameter {{"
        yield f'return {made}("{option.name}", {taken.split()[0]})\n}}\n'
    yield "// rulesWith lists the rules that have an option, for the options that some rule lacks."
    yield "var rulesWith = map[string][]string{"
    for option in options:
        if len(option.by_rule) < len(rules):
            yield f'"{option.name}": {{{quoted(option.by_rule)}}},'
    yield "}"


def write(folder: Path, rules: list[Rule]) -> None:
    settings = Path(__file__).parent / "rust"
    rustfmt = ["rustfmt", "--edition=2024", f"--config-path={settings}"]
    for path, source, formatter in [(RUST, rust_source, rustfmt), (GO, go_source, ["gofmt"])]:
        formatted = subprocess.check_output(formatter, input="\n".join(source(rules)).encode())
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(formatted)


if __name__ == "__main__":
    write(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent, list(rules_of_librift()))
