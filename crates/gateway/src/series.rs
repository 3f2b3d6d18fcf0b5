//! A channel's recent past, in fixed memory.

use std::collections::VecDeque;

/// The spans that the dashboard shows, each as its name, its points and the seconds in a point.
pub(crate) const SPANS: [(&str, u64, u64); 3] =
    [("10 min", 300, 2), ("hour", 240, 15), ("day", 288, 300)];

#[derive(Clone, Copy, Default)]
pub(crate) struct Point {
    /// Its start, in seconds since the epoch.
    pub(crate) time: u64,
    /// The least share left of any budget of requests, and of tokens.
    pub(crate) left: [Option<f32>; 2],
    pub(crate) throttled: u32,
}

#[derive(Default)]
pub(crate) struct Series([VecDeque<Point>; SPANS.len()]);

impl Series {
    pub(crate) fn record(&mut self, now: u64, change: impl Fn(&mut Point)) {
        for (points, (_, count, step)) in self.0.iter_mut().zip(SPANS) {
            if points.back().is_none_or(|last| now >= last.time + step) {
                points.pop_front_if(|first| first.time + count * step <= now);
                points.push_back(Point { time: now - now % step, ..Point::default() });
            }
            points.back_mut().into_iter().for_each(&change);
        }
    }

    pub(crate) fn points(&self, span: usize, now: u64) -> Vec<Point> {
        let (_, count, step) = SPANS[span];
        self.0[span].iter().filter(|point| point.time + count * step > now).copied().collect()
    }
}
