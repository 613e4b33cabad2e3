//! Thins a device's history as it arrives. Every point kept is a real one, and no peak is lost.

use super::Point;

/// What is kept of a run of consecutive points. The earliest wins a tie.
#[derive(Clone, Copy)]
struct Stretch {
    lowest: Point,
    highest: Point,
    most_reserved: Point,
    most_spilled: Point,
    /// The point that lasted longest, or else a pause would be drawn at the height of the peak before it.
    resting: Point,
    rest_nanos: u64,
}

impl Stretch {
    fn of(point: Point) -> Self {
        Self { lowest: point, highest: point, most_reserved: point, most_spilled: point, resting: point, rest_nanos: 0 }
    }

    fn absorb(&mut self, later: &Self) {
        if later.lowest.levels.live_bytes < self.lowest.levels.live_bytes {
            self.lowest = later.lowest;
        }
        if later.highest.levels.live_bytes > self.highest.levels.live_bytes {
            self.highest = later.highest;
        }
        if later.most_reserved.levels.reserved_bytes > self.most_reserved.levels.reserved_bytes {
            self.most_reserved = later.most_reserved;
        }
        if later.most_spilled.levels.spilled_bytes > self.most_spilled.levels.spilled_bytes {
            self.most_spilled = later.most_spilled;
        }
        self.rest(later.resting, later.rest_nanos);
    }

    fn rest(&mut self, point: Point, nanos: u64) {
        if nanos > self.rest_nanos {
            (self.resting, self.rest_nanos) = (point, nanos);
        }
    }
}

pub(super) struct Timeline {
    stretches: Vec<Stretch>,
    most_stretches: usize,
    points_per_stretch: u64,
    /// How many more points the last stretch takes.
    room: u64,
    last: Option<Point>,
}

impl Timeline {
    pub fn new(most_stretches: usize) -> Self {
        let most_stretches = most_stretches.next_multiple_of(2);
        Self { stretches: Vec::new(), most_stretches, points_per_stretch: 1, room: 0, last: None }
    }

    pub fn push(&mut self, point: Point) {
        if let (Some(last), Some(stretch)) = (self.last.replace(point), self.stretches.last_mut()) {
            stretch.rest(last, point.at.nanos.saturating_sub(last.at.nanos));
            if self.room > 0 {
                self.room -= 1;
                return stretch.absorb(&Stretch::of(point));
            }
        }
        self.shrink_to(self.most_stretches - 1);
        self.stretches.push(Stretch::of(point));
        self.room = self.points_per_stretch - 1;
    }

    pub fn shrink_to(&mut self, most_stretches: usize) {
        while self.stretches.len() > most_stretches {
            self.stretches = self.merged(2).collect();
            self.points_per_stretch *= 2;
        }
    }

    /// The highest point of each of at most `count` equal parts.
    pub fn highest_points(&self, count: usize) -> impl Iterator<Item = Point> {
        self.merged(self.stretches.len().div_ceil(count.max(1)).max(1)).map(|part| part.highest)
    }

    /// The points kept, with `extra` among them, in order.
    pub fn points(&self, mut extra: Vec<Point>) -> Vec<Point> {
        let kept = |part: &Stretch| [part.lowest, part.highest, part.most_reserved, part.most_spilled, part.resting];
        let mut points: Vec<_> = self.stretches.iter().flat_map(kept).chain(self.last).collect();
        // The sort is stable, so where both have an event the point that stands for a skipped peak wins.
        points.append(&mut extra);
        points.sort_by_key(|point| point.at.event);
        points.dedup_by_key(|point| point.at.event);
        points
    }

    fn merged(&self, count: usize) -> impl Iterator<Item = Stretch> {
        self.stretches.chunks(count).map(|group| {
            let mut whole = group[0];
            group[1..].iter().for_each(|later| whole.absorb(later));
            whole
        })
    }
}
