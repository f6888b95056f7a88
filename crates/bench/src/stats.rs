//! The few statistics that measurements need.

/// The nearest-rank percentile, or nothing if there are no values.
pub fn percentile<T: Copy + PartialOrd>(values: &[T], percent: usize) -> Option<T> {
    let mut sorted = values.to_vec();
    sorted.sort_by(|a, b| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal));
    sorted.get((values.len() * percent).div_ceil(100).saturating_sub(1)).copied()
}

/// NaN if there are no values, which meets no target.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    percentile(&Vec::from_iter(values), 50).unwrap_or(f64::NAN)
}

/// The slope of the least-squares line through `(x, y)` points.
///
/// A tenant's GPU time climbs in steps of a lease or a kernel. Over a short window the two end
/// points would miss its share by a step; the fitted line hardly depends on where they fall.
pub fn slope(points: &[(f64, f64)]) -> f64 {
    let count = points.len() as f64;
    let mean_x = points.iter().map(|(x, _)| x).sum::<f64>() / count;
    let mean_y = points.iter().map(|(_, y)| y).sum::<f64>() / count;
    let covariance: f64 = points.iter().map(|(x, y)| (x - mean_x) * (y - mean_y)).sum();
    covariance / points.iter().map(|(x, _)| (x - mean_x).powi(2)).sum::<f64>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let values: Vec<u64> = (1..=200).rev().collect();
        assert_eq!([0, 50, 99, 100].map(|p| percentile(&values, p).unwrap()), [1, 100, 198, 200]);
        assert_eq!(percentile::<u64>(&[], 50), None);
    }

    #[test]
    fn the_slope_of_a_staircase_does_not_depend_on_its_phase() {
        // 20 ms of work in every 67 ms, seen every 10 ms for 1.5 s.
        let worked_ms = |ms: u32| f64::from(ms / 67 * 20 + (ms % 67).min(20));
        for phase_ms in 0..67 {
            let times_ms = (0..=150).map(|step| phase_ms + 10 * step);
            let points: Vec<_> = times_ms.map(|ms| (f64::from(ms), worked_ms(ms))).collect();
            assert!((slope(&points) - 20.0 / 67.0).abs() < 0.001, "at phase {phase_ms}");
        }
    }
}
