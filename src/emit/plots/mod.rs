//! The report's plots. Each has a white ground of its own, so it reads the same on a light page and a dark one.

mod bandwidth;
mod heat_map;
mod lines;

use anyhow::Result;
use itertools::Itertools;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::Findings;
use super::findings::ModelTime;
use super::generation::{Bandwidth, Generation};
use crate::domain::Model;
use crate::journal::verification::Verification;
use lines::Panel;

pub const TFLOPS: &str = "tflops.svg";
pub const SPEEDUP: &str = "speedup.svg";
pub const GENERATION: &str = "generation.svg";
pub const TOKENS: &str = "tokens.svg";

const WIDTH: u32 = 900;
const INK: RGBColor = RGBColor(0x24, 0x29, 0x2f);
/// Stock's, and the tuned side's.
const COLOURS: [RGBColor; 2] = [RGBColor(0x8c, 0x95, 0x9f), RGBColor(0x09, 0x69, 0xda)];
const MAX_PANELS: usize = 6;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

fn font(size: u32) -> TextStyle<'static> {
    ("sans-serif", size).into_font().color(&INK)
}

/// XML has no way to write a control character.
fn label(text: &str, most: usize) -> String {
    let shown = text.chars().filter(|c| !c.is_control() && !matches!(c, '\u{fffe}' | '\u{ffff}')).take(most);
    shown.chain((text.chars().count() > most).then_some('…')).collect()
}

/// Four digits do not fit between two ticks.
fn ubatch_label(n: u32) -> String {
    if n.is_multiple_of(1024) { format!("{}k", n / 1024) } else { n.to_string() }
}

/// An SVG file with this title, above what `draw` puts into `height` pixels.
fn figure(title: &str, findings: &Findings, height: u32, draw: impl FnOnce(&Area) -> Result<()>) -> Result<String> {
    const HEAD: u32 = 40;
    let replay = if findings.run.header.replay { " (replay)" } else { "" };
    let mut svg = String::new();
    let root = SVGBackend::with_string(&mut svg, (WIDTH, HEAD + height)).into_drawing_area();
    root.fill(&WHITE)?;
    root.draw_text(&format!("{title}{replay}"), &font(20), (14, 12))?;
    draw(&root.split_vertically(HEAD).1)?;
    root.present()?;
    drop(root);
    Ok(svg)
}

fn timed<'a>(findings: &Findings<'a>) -> Vec<&'a Verification> {
    findings.verified().into_iter().filter(|verification| !verification.tests.is_empty()).collect()
}

pub fn has_tokens(findings: &Findings) -> bool {
    !timed(findings).is_empty()
}

fn bandwidths(findings: &Findings) -> Vec<(String, Bandwidth)> {
    let models = Generation::of(findings, findings.first_models()).into_iter();
    models.filter_map(|model| Some((model.title.clone(), model.bandwidth()?))).take(MAX_PANELS).collect()
}

pub fn has_generation(findings: &Findings) -> bool {
    !bandwidths(findings).is_empty()
}

/// Each plot's file name and text.
pub fn render(findings: &Findings) -> Result<Vec<(String, String)>> {
    let card = label(&findings.run.header.card.name, 40);
    let tflops = |(model, times): (&Model, Vec<ModelTime>)| {
        let point = |time: &ModelTime| (time.n, [time.base_us, time.tuned_us()].map(|us| time.flops / us / 1e6));
        Panel { title: findings.title(model), points: times.iter().map(point).collect() }
    };
    let models = findings.first_models().into_iter().take(MAX_PANELS);
    let title = format!("TFLOPS of each model's matmuls, {card}");
    let mut plots = vec![
        (TFLOPS.into(), lines::render(&title, findings, "tuned", &models.map(tflops).collect_vec())?),
        (SPEEDUP.into(), heat_map::render(&format!("Speedup per operation by type and ubatch, {card}"), findings)?),
    ];
    if has_generation(findings) {
        let title = format!("GB/s of each model's matmuls in generation, {card}");
        plots.push((GENERATION.into(), bandwidth::render(&title, findings, &bandwidths(findings))?));
    }
    let tokens = |verification: &&Verification| Panel {
        title: verification.model.clone(),
        points: verification.tests.iter().filter_map(|test| Some((test.ubatch?, test.speeds()))).collect(),
    };
    let timed = timed(findings);
    if !timed.is_empty() {
        let cards = timed.iter().map(|verification| label(&verification.card, 40)).unique().join(", ");
        let (title, panels) = (format!("Prompt tokens per second in llama.cpp, {cards}"), timed.iter().map(tokens));
        plots
            .push((TOKENS.into(), lines::render(&title, findings, "patched", &panels.take(MAX_PANELS).collect_vec())?));
    }
    Ok(plots)
}
