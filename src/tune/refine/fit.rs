//! Fits one knob's rules to its screening: again and again the rule that gains most, while that pays for its line.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::Reach;
use crate::domain::{Call, CallRule, Kind, ModelKnob, Span};

/// Less than this on a step is noise.
pub const LEAST_GAIN: f64 = 0.01;
/// No rule reaches a step that screening shows this much slower. The proof has the last word on smaller losses.
pub const MOST_LOSS: f64 = 0.02;
/// The gains of a rule's steps must add up to this.
const RULE_PRICE: f64 = 0.025;
/// So a rule does not reach further than it gains.
const IDLE_CALL_PRICE: f64 = 0.001;
/// A step's time says little of a call with a smaller share of the work.
const LEAST_SHARE: f64 = 0.1;
/// The values of one size at which a bound is tried.
const MOST_BOUNDS: usize = 8;
/// Where a rule bounds an open size at both ends, its largest call is at least so many times its smallest. Otherwise it
/// would only memorize a step.
const LEAST_SPAN: u64 = 2;
/// A lower bound keeps so many leading bits: a cache of 8,448 cells is there for a depth of 8,192.
const BOUND_BITS: u32 = 4;

#[derive(Clone, Default)]
pub struct Screening {
    /// For each value, at each of the knob's steps. `None` where it may not be used.
    pub gains: Vec<Vec<Option<f64>>>,
    pub refusals: Vec<String>,
}

/// One call in one step.
struct Point<'a> {
    call: &'a Call,
    /// For each value. `None` if no rule may give it that.
    worth: Vec<Option<f64>>,
}

pub fn fit(knob: &ModelKnob, reaches: &[Reach], screening: &Screening) -> Vec<CallRule> {
    let (mut points, mut rules) = (points(knob, reaches, screening), Vec::new());
    let regions = regions(knob, &points);
    loop {
        let offers = regions.iter().cartesian_product(0..knob.values.len());
        let offers = offers.flat_map(|(spans, value)| offers_in(knob, &points, spans, value));
        // Among equals the first, which has the narrowest bounds.
        let by_worth = offers.filter(|offer| offer.worth > RULE_PRICE).sorted_by(|a, b| b.worth.total_cmp(&a.worth));
        let mut opened = by_worth.map(|offer| with_open_ends(knob, &points, offer.rule));
        let Some(rule) = opened.find(|rule| !memorizes(knob, &points, rule)) else { break };
        points.iter_mut().filter(|point| rule.holds(point.call)).for_each(|point| point.worth.fill(None));
        rules.push(rule);
    }
    if !knob.writes_tests() {
        let numbers = |kind: &Kind| kind.iter().map(|text| text.parse::<i64>().ok()).collect_vec();
        rules.sort_by_key(|rule| rule.kinds.first().map(numbers));
    }
    rules
}

/// A step's gain is shared among its calls by their work.
fn points<'a>(knob: &ModelKnob, reaches: &'a [Reach], screening: &Screening) -> Vec<Point<'a>> {
    let work = |(call, count): &(Call, u32)| {
        let open_sizes = call.sizes.iter().zip(&knob.sizes).filter(|(_, size)| size.is_open);
        f64::from(*count) * open_sizes.map(|(size, _)| (*size).max(1) as f64).product::<f64>()
    };
    let depends_on_depth = reaches.iter().any(|reach| reach.step.depth > 0) && knob.has_features();
    let mut points = Vec::new();
    for (index, Reach { calls, step, .. }) in reaches.iter().enumerate() {
        // An empty context soon fills, so a gain that only it has is worth no rule.
        let most_gain = if depends_on_depth && step.depth == 0 { 0.0 } else { f64::INFINITY };
        let whole: f64 = calls.iter().map(work).sum();
        for one @ (call, _) in calls {
            let worth =
                screening.gains.iter().map(|of_value| worth(of_value[index]?.min(most_gain), work(one) / whole));
            points.push(Point { call, worth: worth.collect() });
        }
    }
    points
}

fn worth(gain: f64, share: f64) -> Option<f64> {
    if share < LEAST_SHARE {
        Some(-IDLE_CALL_PRICE)
    } else if gain < -MOST_LOSS {
        None
    } else if gain < LEAST_GAIN {
        Some(-IDLE_CALL_PRICE)
    } else {
        Some(gain * share)
    }
}

/// Every choice of a span for each size.
fn regions(knob: &ModelKnob, points: &[Point]) -> Vec<Vec<Span>> {
    if !knob.writes_tests() || knob.sizes.is_empty() {
        return vec![vec![Span::default(); knob.sizes.len()]];
    }
    let spans_of = |index: usize| {
        let measured = points.iter().map(|point| point.call.sizes[index]).sorted().dedup().collect_vec();
        spans(&measured, knob.sizes[index].is_open)
    };
    (0..knob.sizes.len()).map(spans_of).multi_cartesian_product().collect()
}

/// From each measured value to each that is no smaller.
fn spans(measured: &[u64], is_open: bool) -> Vec<Span> {
    let spaced = measured.iter().step_by(measured.len().div_ceil(MOST_BOUNDS).max(1));
    let bounds = spaced.chain(measured.last()).dedup().copied().collect_vec();
    let rounded = |size: u64| {
        let dropped_bits = (u64::BITS - size.leading_zeros()).saturating_sub(BOUND_BITS);
        if is_open { size >> dropped_bits << dropped_bits } else { size }
    };
    let mut spans = Vec::new();
    for (index, &least) in bounds.iter().enumerate().rev() {
        spans.extend(bounds[index..].iter().map(|&most| Span { least: Some(rounded(least)), most: Some(most) }));
    }
    spans
}

struct Offer {
    rule: CallRule,
    worth: f64,
}

/// One rule for all the kinds that gain within `spans`, or one for each where a rule cannot test for them.
fn offers_in(knob: &ModelKnob, points: &[Point], spans: &[Span], value: usize) -> Vec<Offer> {
    let mut by_kind: BTreeMap<&Kind, Option<f64>> = BTreeMap::new();
    for Point { call, worth } in points {
        if spans.iter().zip(&call.sizes).all(|(span, size)| span.has(*size)) {
            let sum = by_kind.entry(&call.kind).or_insert(Some(0.0));
            *sum = sum.zip(worth[value]).map(|(sum, own)| sum + own);
        }
    }
    let gaining =
        by_kind.into_iter().filter_map(|(kind, sum)| Some((kind, sum.filter(|sum| *sum > 0.0)?))).collect_vec();
    let offer = |kinds: &[(&Kind, f64)]| Offer {
        rule: CallRule {
            value,
            kinds: kinds.iter().map(|(kind, _)| (*kind).clone()).collect::<BTreeSet<Kind>>(),
            spans: spans.to_vec(),
        },
        worth: kinds.iter().map(|(_, worth)| worth).sum(),
    };
    gaining.chunks(if knob.writes_tests() { usize::MAX } else { 1 }).map(offer).collect()
}

/// One of the sizes, of each measured call for which `rule` holds.
fn sizes_under(points: &[Point], rule: &CallRule, size: usize) -> Vec<u64> {
    points.iter().filter(|point| rule.holds(point.call)).map(|point| point.call.sizes[size]).collect()
}

/// Drops each bound that keeps out no measured call. Calls that the rule leaves alone for another reason have no say: a
/// prompt ends deeper than generation does. One value alone shows no trend, and so opens no end.
fn with_open_ends(knob: &ModelKnob, points: &[Point], mut rule: CallRule) -> CallRule {
    for size in knob.sizes.iter().positions(|size| size.is_open) {
        let span = std::mem::take(&mut rule.spans[size]);
        let measured = sizes_under(points, &rule, size);
        let shows_a_trend = !measured.iter().all_equal();
        rule.spans[size] = Span {
            least: span.least.filter(|least| !shows_a_trend || measured.iter().any(|one| one < least)),
            most: span.most.filter(|most| !shows_a_trend || measured.iter().any(|one| one > most)),
        };
    }
    rule
}

fn memorizes(knob: &ModelKnob, points: &[Point], rule: &CallRule) -> bool {
    let is_narrow = |size: usize| {
        let ends = sizes_under(points, rule, size).into_iter().minmax().into_option();
        ends.is_some_and(|(smallest, largest)| largest < LEAST_SPAN * smallest)
    };
    let is_closed = |span: &Span| span.least.is_some() && span.most.is_some();
    rule.spans.iter().positions(is_closed).any(|size| knob.sizes[size].is_open && is_narrow(size))
}
