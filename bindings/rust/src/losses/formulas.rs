//! Each loss, with its options.

use super::loss::{Evaluate, Input, Loss, or_absent};
use crate::error::{Error, Result};
use crate::slice::readable;
use crate::{Slice, SliceMut, sys};

/// Implements [`Evaluate`] with a call into the library.
macro_rules! evaluate {
    ($formula:ty, |$self:ident, $loss:ident, $inputs:ident, $value:ident| $call:expr
     $(, $more:item)?) => {
        impl Evaluate for $formula {
            $($more)?

            unsafe fn evaluate(
                &$self,
                $loss: &sys::rt_loss,
                $inputs: &[sys::rt_array],
                $value: &mut f64,
            ) -> sys::rt_status {
                // SAFETY: the caller's promise. The formula borrows its own arrays, and mutably
                // those that are written.
                unsafe { $call }
            }
        }
    };
}

/// Per row of `classes` logits, `-log(softmax(logits)[label])`. A label that is out of range is an
/// error, unless it is the [`ignore_index`](Loss::ignore_index).
pub fn cross_entropy<'a>(
    logits: impl Into<Input<'a>>,
    labels: &'a [i64],
    classes: usize,
) -> Loss<'a, CrossEntropy<'a>> {
    Loss::new(CrossEntropy::new(Targets::Labels(labels)), [logits.into()], classes)
}

/// Per row of `classes` logits, `-sum(probabilities * log(softmax(logits)))`.
pub fn soft_cross_entropy<'a>(
    logits: impl Into<Input<'a>>,
    probabilities: impl Into<Slice<'a>>,
    classes: usize,
) -> Loss<'a, CrossEntropy<'a>> {
    let targets = Targets::Probabilities(probabilities.into());
    Loss::new(CrossEntropy::new(targets), [logits.into()], classes)
}

/// The formula of [`cross_entropy`] and [`soft_cross_entropy`].
#[derive(Debug)]
pub struct CrossEntropy<'a> {
    targets: Targets<'a>,
    class_weights: Option<Slice<'a>>,
    ignore_index: Option<i64>,
    label_smoothing: f64,
    softcap: f64,
    temperature: f64,
    z_loss: f64,
    /// Comes from a mutable borrow.
    entropies: Option<Slice<'a>>,
    entropy_upstreams: Option<Slice<'a>>,
}

#[derive(Debug)]
enum Targets<'a> {
    Labels(&'a [i64]),
    Probabilities(Slice<'a>),
}

impl<'a> CrossEntropy<'a> {
    fn new(targets: Targets<'a>) -> Self {
        Self {
            targets,
            class_weights: None,
            ignore_index: None,
            label_smoothing: 0.0,
            softcap: 0.0,
            temperature: 1.0,
            z_loss: 0.0,
            entropies: None,
            entropy_upstreams: None,
        }
    }
}

impl<'a> Loss<'a, CrossEntropy<'a>> {
    /// A weight per class. The mean over labels then divides by the weight of its rows.
    pub fn class_weights(mut self, weights: impl Into<Slice<'a>>) -> Self {
        self.formula.class_weights = Some(weights.into());
        self
    }

    /// The label of rows that give 0 and a zero gradient, and that the mean does not count. It is
    /// -100 by default. With [`soft_cross_entropy`], which has no labels, it is an error.
    pub fn ignore_index(mut self, label: i64) -> Self {
        self.formula.ignore_index = Some(label);
        self
    }

    /// The share of each target, in [0, 1], that is spread evenly over the classes.
    pub fn label_smoothing(mut self, share: f64) -> Self {
        self.formula.label_smoothing = share;
        self
    }

    /// Takes the softmax of `cap * tanh(logits / cap)`. The default, 0, is no cap.
    pub fn softcap(mut self, cap: f64) -> Self {
        self.formula.softcap = cap;
        self
    }

    /// Divides the logits, after any cap. Above 0, and 1 by default.
    pub fn temperature(mut self, temperature: f64) -> Self {
        self.formula.temperature = temperature;
        self
    }

    /// Adds `weight * logsumexp(logits)²` to each row that is not ignored, after any cap and
    /// temperature. It keeps the logits from drifting.
    pub fn z_loss(mut self, weight: f64) -> Self {
        self.formula.z_loss = weight;
        self
    }

    /// Writes the entropy of each row's softmax, or 0 for an ignored row. Only with
    /// [`terms`](Self::terms).
    pub fn entropies(mut self, entropies: impl Into<SliceMut<'a>>) -> Self {
        self.formula.entropies = Some(entropies.into().into());
        self
    }

    /// Adds the gradient of each row's entropy, times its element of `upstreams`. Only with
    /// [`terms`](Self::terms).
    pub fn entropy_upstreams(mut self, upstreams: impl Into<Slice<'a>>) -> Self {
        self.formula.entropy_upstreams = Some(upstreams.into());
        self
    }
}

evaluate!(
    CrossEntropy<'_>,
    |self, loss, inputs, value| {
        let targets = match self.targets {
            Targets::Labels(labels) => readable(labels),
            Targets::Probabilities(probabilities) => probabilities.0,
        };
        let weights = or_absent(self.class_weights);
        let options = sys::rt_cross_entropy_options {
            struct_size: size_of::<sys::rt_cross_entropy_options>() as u64,
            ignore_index: self.ignore_index.unwrap_or(-100),
            label_smoothing: self.label_smoothing,
            softcap: self.softcap,
            temperature: self.temperature,
            z_loss: self.z_loss,
            entropies: or_absent(self.entropies),
            entropy_upstreams: or_absent(self.entropy_upstreams),
        };
        sys::rt_loss_cross_entropy_with(loss, &inputs[0], &targets, &weights, &options, value)
    },
    fn check(&self) -> Result<()> {
        match (&self.targets, self.ignore_index) {
            (Targets::Probabilities(_), Some(_)) => {
                Err(Error::invalid("ignore_index needs labels, not probabilities".into()))
            }
            _ => Ok(()),
        }
    }
);

/// Per element, `-weight * target * log(sigmoid(logit)) - (1 - target) * log(sigmoid(-logit))`.
pub fn binary_cross_entropy<'a>(
    logits: impl Into<Input<'a>>,
    targets: impl Into<Slice<'a>>,
) -> Loss<'a, BinaryCrossEntropy<'a>> {
    let formula = BinaryCrossEntropy { targets: targets.into(), weights: None, weight: 1.0 };
    Loss::new(formula, [logits.into()], 1)
}

/// The formula of [`binary_cross_entropy`].
#[derive(Debug)]
pub struct BinaryCrossEntropy<'a> {
    targets: Slice<'a>,
    weights: Option<Slice<'a>>,
    weight: f64,
}

impl<'a> Loss<'a, BinaryCrossEntropy<'a>> {
    /// The weight of positive targets, 1 by default.
    pub fn positive_weight(mut self, weight: f64) -> Self {
        self.formula.weight = weight;
        self
    }

    /// Further weights of positive targets, which repeat along the elements: one per column, say.
    pub fn positive_weights(mut self, weights: impl Into<Slice<'a>>) -> Self {
        self.formula.weights = Some(weights.into());
        self
    }
}

evaluate!(BinaryCrossEntropy<'_>, |self, loss, inputs, value| {
    let (targets, weights) = (self.targets.0, or_absent(self.weights));
    sys::rt_loss_binary_cross_entropy(loss, &inputs[0], &targets, &weights, self.weight, value)
});

/// Per element, `(prediction - target)²`.
pub fn mse<'a>(
    predictions: impl Into<Input<'a>>,
    targets: impl Into<Slice<'a>>,
) -> Loss<'a, Mse<'a>> {
    Loss::new(Mse(targets.into()), [predictions.into()], 1)
}

/// The formula of [`mse`].
#[derive(Debug)]
pub struct Mse<'a>(Slice<'a>);

evaluate!(Mse<'_>, |self, loss, inputs, value| {
    sys::rt_loss_mse(loss, &inputs[0], &self.0.0, value)
});

/// Per element, `|prediction - target|`.
pub fn mae<'a>(
    predictions: impl Into<Input<'a>>,
    targets: impl Into<Slice<'a>>,
) -> Loss<'a, Mae<'a>> {
    Loss::new(Mae(targets.into()), [predictions.into()], 1)
}

/// The formula of [`mae`].
#[derive(Debug)]
pub struct Mae<'a>(Slice<'a>);

evaluate!(Mae<'_>, |self, loss, inputs, value| {
    sys::rt_loss_mae(loss, &inputs[0], &self.0.0, value)
});

/// Per element, `(prediction - target)² / 2`, but linear from a distance of
/// [`delta`](Loss::delta) on.
pub fn huber<'a>(
    predictions: impl Into<Input<'a>>,
    targets: impl Into<Slice<'a>>,
) -> Loss<'a, Huber<'a>> {
    Loss::new(Huber { targets: targets.into(), delta: 1.0 }, [predictions.into()], 1)
}

/// The formula of [`huber`].
#[derive(Debug)]
pub struct Huber<'a> {
    targets: Slice<'a>,
    delta: f64,
}

impl<'a> Loss<'a, Huber<'a>> {
    /// Where the loss turns linear, 1 by default.
    pub fn delta(mut self, delta: f64) -> Self {
        self.formula.delta = delta;
        self
    }
}

evaluate!(Huber<'_>, |self, loss, inputs, value| {
    sys::rt_loss_huber(loss, &inputs[0], &self.targets.0, self.delta, value)
});

/// Per row, of the distance `d` between `a` and `b`: `d² / 2` where they are `similar`, and
/// `max(0, margin - d)² / 2` where they are not.
pub fn contrastive<'a>(
    a: impl Into<Input<'a>>,
    b: impl Into<Input<'a>>,
    similar: &'a [bool],
    columns: usize,
) -> Loss<'a, Contrastive<'a>, 2> {
    Loss::new(Contrastive { similar, margin: 1.0 }, [a.into(), b.into()], columns)
}

/// The formula of [`contrastive`].
#[derive(Debug)]
pub struct Contrastive<'a> {
    similar: &'a [bool],
    margin: f64,
}

impl<'a> Loss<'a, Contrastive<'a>, 2> {
    /// The distance from which a dissimilar pair costs nothing, 1 by default.
    pub fn margin(mut self, margin: f64) -> Self {
        self.formula.margin = margin;
        self
    }
}

evaluate!(Contrastive<'_>, |self, loss, inputs, value| {
    let (narrow, wide): (Vec<f32>, Vec<f64>);
    let similar = if inputs[0].dtype == sys::RT_FLOAT64 {
        wide = self.similar.iter().copied().map(f64::from).collect();
        readable(&wide)
    } else {
        narrow = self.similar.iter().copied().map(f32::from).collect();
        readable(&narrow)
    };
    sys::rt_loss_contrastive(loss, &inputs[0], &inputs[1], &similar, self.margin, value)
});

/// Per row of a `size` by `size` matrix, the cross-entropy of `similarities / temperature` against
/// the diagonal. The matrix is your product of queries and keys from
/// [`normalize_rows`](super::normalize_rows).
pub fn info_nce<'a>(similarities: impl Into<Input<'a>>, size: usize) -> Loss<'a, InfoNce> {
    Loss::new(InfoNce { temperature: 0.07 }, [similarities.into()], size)
}

/// The formula of [`info_nce`].
#[derive(Debug)]
pub struct InfoNce {
    temperature: f64,
}

impl Loss<'_, InfoNce> {
    /// Divides the similarities, and is 0.07 by default.
    pub fn temperature(mut self, temperature: f64) -> Self {
        self.formula.temperature = temperature;
        self
    }
}

evaluate!(InfoNce, |self, loss, inputs, value| {
    sys::rt_loss_info_nce(loss, &inputs[0], self.temperature, value)
});

/// Per row, the divergence from a standard normal:
/// `sum(mean² + exp(log_variance) - 1 - log_variance) / 2`.
pub fn gaussian_kl<'a>(
    mean: impl Into<Input<'a>>,
    log_variance: impl Into<Input<'a>>,
    columns: usize,
) -> Loss<'a, GaussianKl, 2> {
    Loss::new(GaussianKl(()), [mean.into(), log_variance.into()], columns)
}

/// The formula of [`gaussian_kl`].
#[derive(Debug)]
pub struct GaussianKl(());

evaluate!(GaussianKl, |self, loss, inputs, value| {
    sys::rt_loss_gaussian_kl(loss, &inputs[0], &inputs[1], value)
});
