//! Stock and tuned against the ubatch, a panel per model.

use anyhow::Result;
use itertools::Itertools;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{Area, COLOURS, INK, figure, fitted, font, ubatch_label};
use crate::journal::Run;

const PANEL_HEIGHT: u32 = 290;
const GRID: RGBColor = RGBColor(0xe6, 0xe9, 0xed);

pub struct Panel {
    pub title: String,
    /// Stock's value and the tuned one, by rising ubatch.
    pub points: Vec<(u32, [f64; 2])>,
}

pub fn render(title: &str, run: &Run, tuned: &str, panels: &[Panel]) -> Result<String> {
    let columns = if panels.len() == 4 { 2 } else { panels.len().clamp(1, 3) };
    let rows = panels.len().div_ceil(columns).max(1);
    figure(title, run, PANEL_HEIGHT * rows as u32, |area| {
        let mut panels = panels.iter().zip(area.split_evenly((rows, columns)));
        panels.try_for_each(|(panel, area)| draw(panel, &below_title(&panel.title, &area)?, ["stock", tuned]))
    })
}

/// Writes `title`, with any remark in brackets on a line of its own, and returns the rest of `area`.
fn below_title<'a>(title: &str, area: &Area<'a>) -> Result<Area<'a>> {
    const LINE_HEIGHT: i32 = 17;
    let (name, remark) = title.split_at(title.find(" (").unwrap_or(title.len()));
    let width = area.dim_in_pixel().0;
    for (line, text, size) in [(0, name, 16), (1, remark.trim(), 14)] {
        let centred = font(size).pos(Pos::new(HPos::Center, VPos::Top));
        area.draw_text(&fitted(text, size, width - 12), &centred, (width as i32 / 2, 8 + line * LINE_HEIGHT))?;
    }
    Ok(area.split_vertically(2 * LINE_HEIGHT).1)
}

fn draw(panel: &Panel, area: &Area, names: [&str; 2]) -> Result<()> {
    let x = |n: u32| f64::from(n).log2();
    let (first, last) = panel.points.iter().map(|(n, _)| x(*n)).minmax().into_option().unwrap_or_default();
    let top = panel.points.iter().flat_map(|(_, values)| *values).fold(f64::MIN_POSITIVE, f64::max);
    let mut chart = ChartBuilder::on(area)
        .margin(12)
        .x_label_area_size(36)
        .y_label_area_size(50)
        .build_cartesian_2d(first.floor() - 0.3..last.ceil() + 0.3, 0.0..1.08 * top)?;
    let ubatch = |x: &f64| if x.fract() == 0.0 { ubatch_label(x.exp2() as u32) } else { String::new() };
    // Six digits would not fit beside the axis.
    let value = |y: &f64| if *y >= 1e4 { format!("{}k", (y / 1e3) as f32) } else { (*y as f32).to_string() };
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(GRID)
        .axis_style(INK)
        .label_style(font(14))
        .x_labels(9)
        .y_labels(6)
        .x_label_formatter(&ubatch)
        .y_label_formatter(&value)
        .x_desc("ubatch")
        .draw()?;
    for (side, colour) in COLOURS.into_iter().enumerate() {
        let points = panel.points.iter().map(|(n, values)| (x(*n), values[side]));
        chart
            .draw_series(LineSeries::new(points, colour.filled().stroke_width(2)).point_size(3))?
            .label(names[side])
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(3)));
    }
    Ok(chart.configure_series_labels().position(SeriesLabelPosition::UpperLeft).label_font(font(14)).draw()?)
}
