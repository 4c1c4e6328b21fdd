//! The flags of the decision, which `sweep`, `emit` and `merge` share.

use anyhow::{Context, Result};
use clap::Args;
use strum::VariantArray;

use crate::arguments::{List, flatten, list, named, or};
use crate::domain::{LeverName, Policy, TableScope};

#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Decision")]
pub struct PolicyOptions {
    /// What may change: table, stream-k, moe-width, moe-rows, dense-width, fused, dispatch, blas-type, dequantize, mmvq, few [default: all]
    #[arg(long, value_name = "LIST", value_parser = levers)]
    levers: Vec<List<LeverName>>,
    /// Percent that a change must gain over the points that it touches [default: 2]
    #[arg(long, value_name = "PCT", value_parser = percent)]
    min_gain: Option<f64>,
    /// Percent that any one point may lose [default: 2]
    #[arg(long, value_name = "PCT", value_parser = percent)]
    max_regression: Option<f64>,
    /// Percent that BLAS must gain over the points that it takes over [default: 10]
    #[arg(long, value_name = "PCT", value_parser = percent)]
    blas_margin: Option<f64>,
    /// For a table that several generations share: `generation` adds one for the measured GPU, `family` edits it in place [default: generation]
    #[arg(long, value_parser = scope)]
    scope: Option<TableScope>,
    /// Accept AMD kernels past upstream's budget of 256 VGPRs where stock keeps it
    #[arg(long)]
    allow_vgpr_overrun: bool,
}

fn levers(text: &str) -> Result<List<LeverName>> {
    list(text, |item| {
        if item.eq_ignore_ascii_case("all") {
            Ok(LeverName::VARIANTS.to_vec())
        } else {
            Ok(vec![named("lever", item)?])
        }
    })
}

fn scope(text: &str) -> Result<TableScope> {
    named("scope", text)
}

fn percent(text: &str) -> Result<f64> {
    let value = text.trim().trim_end_matches('%').trim().parse().ok().filter(|value| (0.0..100.0).contains(value));
    value.context("a percentage is a number from 0 to below 100, such as 2.5")
}

impl PolicyOptions {
    /// `base`, with what these options set.
    pub fn over(&self, base: &Policy) -> Policy {
        Policy {
            levers: if self.levers.is_empty() {
                base.levers.clone()
            } else {
                flatten(&self.levers).into_iter().collect()
            },
            min_gain: self.min_gain.unwrap_or(base.min_gain),
            max_regression: self.max_regression.unwrap_or(base.max_regression),
            blas_margin: self.blas_margin.unwrap_or(base.blas_margin),
            scope: self.scope.unwrap_or(base.scope),
            allow_vgpr_overrun: self.allow_vgpr_overrun || base.allow_vgpr_overrun,
            types: base.types.clone(),
            only: base.only.clone(),
        }
    }

    pub(super) fn or(self, other: PolicyOptions) -> PolicyOptions {
        PolicyOptions {
            levers: or(self.levers, other.levers),
            min_gain: self.min_gain.or(other.min_gain),
            max_regression: self.max_regression.or(other.max_regression),
            blas_margin: self.blas_margin.or(other.blas_margin),
            scope: self.scope.or(other.scope),
            allow_vgpr_overrun: self.allow_vgpr_overrun || other.allow_vgpr_overrun,
        }
    }
}
