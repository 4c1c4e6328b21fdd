//! The GB/s of each model's matmuls in generation, as bars against the card's bandwidth.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{COLOURS, INK, WIDTH, figure, font, label};
use crate::emit::Findings;
use crate::emit::generation::Bandwidth;

const BAR: i32 = 18;
/// Two bars and a gap.
const MODEL: i32 = 2 * BAR + 12;
const NAMES: i32 = 330;
/// Room for the number at the end of a bar.
const NUMBERS: i32 = 100;

pub fn render(title: &str, findings: &Findings, models: &[(String, Bandwidth)]) -> Result<String> {
    let peak = findings.run.header.card.bandwidth.map(f64::from);
    let largest = models.iter().flat_map(|(_, own)| [own.stock, own.tuned]).chain(peak).fold(1.0, f64::max);
    let x = |rate: f64| NAMES + (f64::from(WIDTH as i32 - NAMES - NUMBERS) * rate / largest) as i32;
    let aligned = |side: HPos| font(14).pos(Pos::new(side, VPos::Center));
    let bottom = MODEL * models.len() as i32;
    figure(title, findings.run, (bottom + 2 * BAR) as u32, |area| {
        for (top, (name, own)) in (0..).step_by(MODEL as usize).zip(models) {
            area.draw_text(&label(name, 44), &aligned(HPos::Right), (NAMES - 8, top + BAR))?;
            let bars = [(top, "stock", own.stock), (top + BAR, "tuned", own.tuned)];
            for ((top, side, rate), colour) in bars.into_iter().zip(COLOURS) {
                area.draw(&Rectangle::new([(NAMES, top), (x(rate), top + BAR - 2)], colour.filled()))?;
                area.draw_text(&format!("{rate:.0} {side}"), &aligned(HPos::Left), (x(rate) + 6, top + BAR / 2))?;
            }
        }
        if let Some(peak) = peak {
            area.draw(&PathElement::new([(x(peak), 0), (x(peak), bottom)], INK))?;
            area.draw_text(&format!("the card's {peak:.0}"), &aligned(HPos::Center), (x(peak), bottom + BAR))?;
        }
        Ok(())
    })
}
