//! The mean speedup of each type at each ubatch, for dense operations and for MoE.

use anyhow::Result;
use itertools::Itertools;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{WIDTH, figure, font, ubatch_label};
use crate::domain::Family;
use crate::domain::stats::mean;
use crate::emit::Findings;

const ROW: i32 = 21;
const NAMES: i32 = 76;
const GAP: i32 = 16;
const MAX_COLUMNS: usize = 12;

/// The speedup that gets the full colour; a loss gets it ten times sooner.
const FULL: f64 = 3.0;

/// Blue for a gain and orange for a loss, which every eye tells apart. Dark text reads on all of them.
fn colour(gain: f64) -> RGBColor {
    let (full, share) = if gain < 0.0 { ([0xfb, 0x8f, 0x44], -10.0 * gain) } else { ([0x54, 0xae, 0xff], gain) };
    let mix = |full: i32| (246.0 + f64::from(full - 246) * (share / FULL.ln()).min(1.0)) as u8;
    RGBColor(mix(full[0]), mix(full[1]), mix(full[2]))
}

pub fn render(title: &str, findings: &Findings) -> Result<String> {
    let mut all = findings.results().map(|result| result.point.n).sorted().dedup().collect_vec();
    if all.len() > MAX_COLUMNS && all.iter().filter(|n| n.is_power_of_two()).count() >= MAX_COLUMNS / 2 {
        all.retain(|n| n.is_power_of_two());
    }
    let ubatches = all.iter().copied().step_by(all.len().div_ceil(MAX_COLUMNS).max(1)).collect_vec();
    let families = findings.results().map(|result| result.point.family()).sorted().dedup().collect_vec();
    let panel = (WIDTH as i32 - NAMES) / families.len().max(1) as i32;
    let cell = ((panel - GAP) / ubatches.len().max(1) as i32).min(80);
    let middle = |size: u32| font(size).pos(Pos::new(HPos::Center, VPos::Center));
    let top = |row: usize| (row as i32 + 2) * ROW;

    figure(title, findings.run, (top(findings.types.len()) + GAP) as u32, |area| {
        for (row, of_type) in findings.types.iter().enumerate() {
            let style = font(14).pos(Pos::new(HPos::Right, VPos::Center));
            area.draw_text(of_type.problem.ty.name(), &style, (NAMES - 8, top(row) + ROW / 2))?;
        }
        for (left, family) in (NAMES..).step_by(panel as usize).zip(families) {
            let name = if family == Family::Moe { "MoE (MUL_MAT_ID)" } else { "Dense (MUL_MAT)" };
            area.draw_text(name, &middle(16), (left + cell * ubatches.len() as i32 / 2, ROW / 2))?;
            for (left, n) in (left..).step_by(cell as usize).zip(&ubatches) {
                area.draw_text(&ubatch_label(*n), &middle(13), (left + cell / 2, ROW + ROW / 2))?;
                for (row, of_type) in findings.types.iter().enumerate() {
                    let here = of_type.results.values().filter(|at| (at.point.n, at.point.family()) == (*n, family));
                    let gain = mean(here.map(|result| result.estimate.gain));
                    if gain.is_finite() {
                        let corners = [(left, top(row)), (left + cell - 1, top(row) + ROW - 1)];
                        area.draw(&Rectangle::new(corners, colour(gain).filled()))?;
                        let text = if gain.exp() < 9.995 {
                            format!("{:.2}", gain.exp())
                        } else {
                            format!("{:.1}", gain.exp())
                        };
                        area.draw_text(&text, &middle(14), (left + cell / 2, top(row) + ROW / 2))?;
                    }
                }
            }
        }
        Ok(())
    })
}
