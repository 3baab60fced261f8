//! Reads the test vectors that every language shares. The file describes its own format.

use std::collections::BTreeMap;
use std::sync::LazyLock;

const VECTORS: &str = include_str!("../../../../tests/reference/vectors.txt");

pub struct Case {
    kind: &'static str,
    pub function: &'static str,
    title: &'static str,
    entries: BTreeMap<&'static str, Vec<f64>>,
}

/// A float type that the cases run in.
pub trait Real: rift::WideFloat + Into<f64> {
    const NAME: &str;
    fn from_f64(number: f64) -> Self;
}

impl Real for f32 {
    const NAME: &str = "float32";
    fn from_f64(number: f64) -> Self {
        number as f32
    }
}

impl Real for f64 {
    const NAME: &str = "float64";
    fn from_f64(number: f64) -> Self {
        number
    }
}

/// The cases of one kind, of which there must be some.
pub fn cases(kind: &str) -> Vec<&'static Case> {
    static ALL: LazyLock<Vec<Case>> = LazyLock::new(parse);
    let cases: Vec<_> = ALL.iter().filter(|case| case.kind == kind).collect();
    assert!(!cases.is_empty(), "no cases of kind {kind}");
    cases
}

fn parse() -> Vec<Case> {
    let mut cases = Vec::<Case>::new();
    for line in VECTORS.lines().filter(|line| !line.starts_with('#')) {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [] => {}
            ["case", kind, function, title] => {
                cases.push(Case { kind, function, title, entries: BTreeMap::new() });
            }
            [key, ref numbers @ ..] => {
                let numbers = numbers.iter().map(|number| number.parse().unwrap());
                cases.last_mut().unwrap().entries.insert(key, numbers.collect());
            }
        }
    }
    cases
}

/// Compares results with a case, to the tolerance of one float type.
pub struct Tolerance {
    relative: f64,
    absolute: f64,
}

impl Tolerance {
    pub fn of<T: Real>() -> Self {
        let case = cases("tolerance").into_iter().find(|case| case.function == T::NAME).unwrap();
        Self { relative: case.number("relative"), absolute: case.number("absolute") }
    }

    #[track_caller]
    pub fn check(&self, case: &Case, key: &str, actual: &[impl Copy + Into<f64>]) {
        let actual: Vec<f64> = actual.iter().map(|&number| number.into()).collect();
        let expected = case.array::<f64>(key);
        let is_close =
            |(a, e): (&f64, &f64)| (a - e).abs() <= self.relative * e.abs() + self.absolute;
        assert!(
            actual.len() == expected.len() && actual.iter().zip(&expected).all(is_close),
            "{} {}: {key} is {actual:?}, not {expected:?}",
            case.function,
            case.title,
        );
    }
}

impl Case {
    pub fn optional<T: Real>(&self, key: &str) -> Option<Vec<T>> {
        Some(self.entries.get(key)?.iter().copied().map(T::from_f64).collect())
    }

    #[track_caller]
    pub fn array<T: Real>(&self, key: &str) -> Vec<T> {
        self.optional(key).unwrap_or_else(|| panic!("{} has no {key}", self.function))
    }

    #[track_caller]
    pub fn number(&self, key: &str) -> f64 {
        self.array(key)[0]
    }

    /// The keys that begin with `prefix`, without it, and the first number of each.
    pub fn under(&self, prefix: &'static str) -> impl Iterator<Item = (&'static str, f64)> {
        let entries = self.entries.iter();
        entries.filter_map(move |(key, numbers)| Some((key.strip_prefix(prefix)?, numbers[0])))
    }
}
