//! The report's plots. Each has a white ground of its own, so it reads the same on a light page and a dark one.

mod bandwidth;
mod heat_map;
mod lines;

use anyhow::Result;
use itertools::Itertools;
use plotters::coord::Shift;
use plotters::prelude::*;
use strum::VariantArray;

use super::findings::ModelTime;
use super::generation::{Bandwidth, Generation};
use super::{Conclusion, Findings, PatchSet};
use crate::domain::Model;
use crate::journal::Run;
use crate::journal::verification::Verification;
use lines::Panel;

pub use Plot::{Generation as GENERATION, Speedup as SPEEDUP, Tflops as TFLOPS, Tokens as TOKENS};

/// It is shown as its file's name.
#[derive(Clone, Copy, PartialEq, Eq, strum::Display, strum::VariantArray)]
pub enum Plot {
    #[strum(to_string = "tflops.svg")]
    Tflops,
    #[strum(to_string = "speedup.svg")]
    Speedup,
    #[strum(to_string = "generation.svg")]
    Generation,
    #[strum(to_string = "tokens.svg")]
    Tokens,
}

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

/// As much of `text` as fits into `pixels` in DejaVu Sans, the widest font that a viewer is likely to take.
fn fitted(text: &str, size: u32, pixels: u32) -> String {
    label(text, (2 * pixels / size) as usize)
}

/// Four digits do not fit between two ticks.
fn ubatch_label(n: u32) -> String {
    if n.is_multiple_of(1024) { format!("{}k", n / 1024) } else { n.to_string() }
}

/// An SVG file with this title, above what `draw` puts into `height` pixels.
fn figure(title: &str, run: &Run, height: u32, draw: impl FnOnce(&Area) -> Result<()>) -> Result<String> {
    const HEAD: u32 = 40;
    let replay = if run.header.replay { " (replay)" } else { "" };
    let mut svg = String::new();
    let root = SVGBackend::with_string(&mut svg, (WIDTH, HEAD + height)).into_drawing_area();
    root.fill(&WHITE)?;
    root.draw_text(&fitted(&format!("{title}{replay}"), 20, WIDTH), &font(20), (14, 12))?;
    draw(&root.split_vertically(HEAD).1)?;
    root.present()?;
    drop(root);
    Ok(svg)
}

fn timed<'a>(set: PatchSet<'a, '_>) -> Vec<&'a Verification> {
    set.verified().into_iter().filter(|verification| !verification.tests.is_empty()).collect()
}

pub fn has_tokens(set: PatchSet) -> bool {
    !timed(set).is_empty()
}

fn bandwidths(findings: &Findings) -> Vec<(String, Bandwidth)> {
    let models = Generation::of(findings, findings.first_models()).into_iter();
    models.filter_map(|model| Some((model.title.clone(), model.bandwidth()?))).take(MAX_PANELS).collect()
}

pub fn has_generation(findings: &Findings) -> bool {
    !bandwidths(findings).is_empty()
}

impl Plot {
    /// How its title starts, in every release.
    pub fn title(self) -> &'static str {
        match self {
            Plot::Tflops => "TFLOPS of each model's matmuls",
            Plot::Speedup => "Speedup per operation by type and ubatch",
            Plot::Generation => "GB/s of each model's matmuls in generation",
            Plot::Tokens => "Prompt tokens per second in llama.cpp",
        }
    }

    /// With the name of the generation, if it shows one among several.
    pub fn file_name(self, generation: Option<&str>) -> String {
        generation.map_or(self.to_string(), |name| self.to_string().replace('.', &format!("-{name}.")))
    }

    /// `None` if the run has nothing for it to show.
    fn render(self, findings: &Findings) -> Result<Option<String>> {
        let title = format!("{}, {}", self.title(), label(&findings.run.header.card.name, 40));
        Ok(match self {
            Plot::Tflops => Some(tflops(&title, findings)?),
            Plot::Speedup => Some(heat_map::render(&title, findings)?),
            Plot::Generation if has_generation(findings) => {
                Some(bandwidth::render(&title, findings, &bandwidths(findings))?)
            }
            Plot::Generation => None,
            Plot::Tokens => tokens(findings.patch_set())?,
        })
    }
}

fn tflops(title: &str, findings: &Findings) -> Result<String> {
    let panel = |(model, times): (&Model, Vec<ModelTime>)| {
        let point = |time: &ModelTime| (time.n, [time.base_us, time.tuned_us()].map(|us| time.flops / us / 1e6));
        Panel { title: findings.title(model), points: times.iter().map(point).collect() }
    };
    let models = findings.first_models().into_iter().take(MAX_PANELS);
    lines::render(title, findings.run, "tuned", &models.map(panel).collect_vec())
}

/// `None` if no model was timed with these patches.
pub fn tokens(set: PatchSet) -> Result<Option<String>> {
    let timed = timed(set);
    if timed.is_empty() {
        return Ok(None);
    }
    let panel = |verification: &&Verification| Panel {
        title: verification.model.clone(),
        points: verification.tests.iter().filter_map(|test| Some((test.ubatch?, test.speeds()))).collect(),
    };
    let cards = timed.iter().map(|verification| label(&verification.card, 40)).unique().join(", ");
    let panels = timed.iter().map(panel).take(MAX_PANELS).collect_vec();
    lines::render(&format!("{}, {cards}", Plot::Tokens.title()), set.run, "patched", &panels).map(Some)
}

/// Each plot's file name and text.
pub fn render(conclusion: &Conclusion) -> Result<Vec<(String, String)>> {
    let mut plots = Vec::new();
    for (findings, plot) in conclusion.generations.iter().cartesian_product(Plot::VARIANTS) {
        plots.extend(plot.render(findings)?.map(|text| (plot.file_name(findings.name), text)));
    }
    if conclusion.generations.len() > 1 {
        plots.extend(tokens(conclusion.patch_set())?.map(|text| (Plot::Tokens.to_string(), text)));
    }
    Ok(plots)
}
