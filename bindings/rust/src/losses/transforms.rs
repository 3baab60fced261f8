//! The steps that lead up to a loss, and their gradients.

use super::loss::shaped_like;
use crate::error::{Result, call};
use crate::{Slice, SliceMut, sys};

/// Writes `mean + exp(log_variance / 2) * noise` to `sample`.
///
/// ```
/// let mut sample = [0.0];
/// rift::losses::reparameterize(&[1.0], &[0.0], &[0.5], &mut sample)?;
/// assert_eq!(sample, [1.5]);
/// # Ok::<(), rift::Error>(())
/// ```
pub fn reparameterize<'a>(
    mean: impl Into<Slice<'a>>,
    log_variance: impl Into<Slice<'a>>,
    noise: impl Into<Slice<'a>>,
    sample: impl Into<SliceMut<'a>>,
) -> Result<()> {
    let (mean, log_variance, noise) = (mean.into(), log_variance.into().0, noise.into().0);
    let (loss, sample) = (shaped_like(mean, 1)?, sample.into().0);
    // SAFETY: every array is borrowed for `'a`, and the sample mutably.
    call(|| unsafe { sys::rt_reparameterize(&loss, &mean.0, &log_variance, &noise, &sample) })
}

/// From the gradient of a [`reparameterize`]d sample, writes those of its mean and log-variance.
pub fn reparameterize_backward<'a>(
    log_variance: impl Into<Slice<'a>>,
    noise: impl Into<Slice<'a>>,
    sample_gradient: impl Into<Slice<'a>>,
    mean_gradient: impl Into<SliceMut<'a>>,
    log_variance_gradient: impl Into<SliceMut<'a>>,
) -> Result<()> {
    let log_variance = log_variance.into();
    let (noise, upstream) = (noise.into().0, sample_gradient.into().0);
    let mut loss = shaped_like(log_variance, 1)?;
    loss.gradients = [mean_gradient.into().0, log_variance_gradient.into().0];
    // SAFETY: every array is borrowed for `'a`, and the two results mutably.
    call(|| unsafe { sys::rt_reparameterize_backward(&loss, &log_variance.0, &noise, &upstream) })
}

/// Writes each row over `sqrt(|row|² + 1e-12)` to `units`.
pub fn normalize_rows<'a>(
    rows: impl Into<Slice<'a>>,
    columns: usize,
    units: impl Into<SliceMut<'a>>,
) -> Result<()> {
    let (rows, units) = (rows.into(), units.into().0);
    let loss = shaped_like(rows, columns)?;
    // SAFETY: both arrays are borrowed for `'a`, and the units mutably.
    call(|| unsafe { sys::rt_normalize_rows(&loss, &rows.0, &units) })
}

/// From the gradient of the units that [`normalize_rows`] gave, writes that of the rows.
pub fn normalize_rows_backward<'a>(
    rows: impl Into<Slice<'a>>,
    columns: usize,
    unit_gradient: impl Into<Slice<'a>>,
    row_gradient: impl Into<SliceMut<'a>>,
) -> Result<()> {
    let (rows, upstream) = (rows.into(), unit_gradient.into().0);
    let mut loss = shaped_like(rows, columns)?;
    loss.gradients[0] = row_gradient.into().0;
    // SAFETY: every array is borrowed for `'a`, and the result mutably.
    call(|| unsafe { sys::rt_normalize_rows_backward(&loss, &rows.0, &upstream) })
}
