//! Runs a tree's own host functions, to learn what each architecture gets of it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

use super::cpp::{Program, Value};
use super::edit::{Edited, Scope};
use super::row::MAX_J;
use super::table::Table;
use super::target::TypeRows;
use super::tuning::Width;
use super::{Arch, Limits, QuantType, Rows, Target, Tree, Vendor, arch};

/// A tree's parsed parts, to resolve several architectures from.
pub struct Resolver<'a> {
    tree: &'a Tree,
    pub(super) program: Program,
    pub tables: Vec<Table>,
    /// The statements of `mmq.cu` that set MUL_MAT_ID's width, in trees that have them.
    moe_width_rule: Option<String>,
    moe_pads_by_tokens: bool,
    pairs_share_limit: bool,
}

impl<'a> Resolver<'a> {
    pub fn new(tree: &'a Tree, tables: Vec<Table>) -> Result<Resolver<'a>> {
        let (source, host) = (Edited::new(tree), Scope::Function("ggml_cuda_mul_mat_q"));
        let moe_width_rule = match source.find("mmq.cuh", Scope::File, "args.ncols_opt") {
            Err(_) => None,
            Ok(_) => {
                let start = source.find("mmq.cu", host, "int64_t ncols_opt = ne12;")?.start;
                let end = source.find("mmq.cu", host, "const mmq_args args =")?.start;
                let rule =
                    source.text("mmq.cu")?.get(start..end).context("cannot understand MoE's width rule in mmq.cu")?;
                Some(super::cpp::blank_comments(rule) + "return ncols_opt;")
            }
        };
        Ok(Resolver {
            tree,
            program: tree.program()?,
            tables,
            moe_width_rule,
            moe_pads_by_tokens: source.quote("mmq.cu", host, "ggml_cuda_mmq_get_J_max(…)")?.contains("ne12"),
            pairs_share_limit: source.find("mmq.cuh", Scope::File, super::patch::FALLBACK_LIMIT).is_ok(),
        })
    }

    /// The table that the tree's host code picks for `arch`, then those behind it.
    pub fn chain(&self, arch: Arch) -> Result<Vec<&Table>> {
        let name = |text: &str| Value::Name(text.to_owned());
        let arguments =
            [name("GGML_TYPE_Q4_0"), Value::Int(8), Value::Int(0), Value::Int(arch.cc()), name("GGML_PREC_Q8")];
        let Value::Name(function) = self.program.call("ggml_cuda_mmq_get_config", &arguments)? else {
            bail!("`ggml_cuda_mmq_get_config` in mmq.cuh names no table for {arch}");
        };
        let (mut chain, mut next) = (Vec::new(), Some(&function));
        while let Some(function) = next {
            let table = self.tables.iter().find(|table| table.function == *function);
            let table =
                table.with_context(|| format!("no mmq-config-*.cuh defines `{function}`, which {arch} uses"))?;
            ensure!(chain.len() < self.tables.len(), "the table {} falls back to itself", table.name);
            chain.push(table);
            next = table.falls_back_to.as_ref();
        }
        Ok(chain)
    }

    pub fn matrix_cores(&self, arch: Arch) -> Result<bool> {
        Ok(self.program.call("use_mma_data_layout", &[Value::Int(arch.cc())])?.int()? != 0)
    }

    pub fn target(&self, arch: Arch, limits: Limits) -> Result<Target> {
        let chain = self.chain(arch)?;
        let mut shared_with = Vec::new();
        for other in arch::ALL.iter().filter(|other| other.generation() != arch.generation()) {
            if self.chain(*other)?.iter().any(|table| table.name == chain[0].name) {
                shared_with.push((*other, self.matrix_cores(*other)?));
            }
        }
        let matrix_cores = self.matrix_cores(arch)?;
        let mut types = BTreeMap::new();
        for info in &self.tree.types {
            if let Some(rows) = self.type_rows(&chain, info.ty, matrix_cores)? {
                types.insert(info.ty, rows);
            }
        }
        Ok(Target {
            arch,
            limits,
            tables: chain.into_iter().cloned().collect(),
            shared_with,
            types,
            matrix_cores,
            moe_width: self.moe_width(arch).context("cannot understand MoE's width rule in mmq.cu")?,
            moe_pads_by_tokens: self.moe_pads_by_tokens,
            pairs_share_limit: self.pairs_share_limit && arch.vendor() == Vendor::Nvidia,
        })
    }

    pub fn pairs_share_limit(&self) -> bool {
        self.pairs_share_limit
    }

    /// The rows that count for `ty`: the first entry of each key along the chain.
    pub(super) fn type_rows(&self, chain: &[&Table], ty: QuantType, matrix_cores: bool) -> Result<Option<TypeRows>> {
        let enumerator = ty.enumerator();
        let mut first = BTreeMap::new();
        for entry in chain.iter().flat_map(|table| &table.entries).filter(|entry| entry.enumerator == enumerator) {
            first.entry((entry.fallback, entry.j)).or_insert(&entry.case);
        }
        let Some((_, layout)) = first.values().find_map(|case| case.as_ref()) else { return Ok(None) };
        let mut rows = [Rows::new(), Rows::new()];
        for (&(fallback, j), case) in first.iter().filter(|((_, j), _)| *j <= MAX_J && j % 8 == 0) {
            rows[usize::from(fallback)].extend(case.as_ref().map(|(setting, _)| (j, *setting)));
        }
        let ints = if matrix_cores {
            32 * self.program.call("ggml_cuda_mmq_get_sram_stride", &[Value::Name(layout.sram.clone())])?.int()?
        } else {
            match self.program.call("mmq_get_dp4a_tile_x_sizes", &[Value::Name(enumerator), Value::Int(32)])? {
                Value::List(parts) => parts.iter().sum(),
                other => other.int()?,
            }
        };
        ensure!((1..1 << 16).contains(&ints), "mmq.cuh gives no tile size for {ty} with {}", layout.sram);
        let native_fp4 = layout.sram.ends_with("LAYOUT_FP4");
        Ok(Some(TypeRows { layout: layout.clone(), rows, native_fp4, tile_bytes_per_32: 4 * ints as u32 }))
    }

    fn moe_width(&self, arch: Arch) -> Result<Width> {
        let Some(rule) = &self.moe_width_rule else { return Ok(Width::Tokens) };
        let mut matching = vec![Width::Tokens];
        matching.extend(Width::MEANS);
        for (n, used, experts) in [(9, 4, 32), (100, 8, 128), (1000, 2, 16), (2048, 10, 512)] {
            let variables =
                [("cc", arch.cc()), ("ne12", n.into()), ("n_expert_used", used.into()), ("ne02", experts.into())];
            let width = self.program.run(rule, &variables)?.int()?;
            matching.retain(|rule| i64::from(rule.columns(n, used, experts)) == width);
        }
        matching.first().copied().context("it is neither n nor a multiple of the mean tokens per expert")
    }
}
