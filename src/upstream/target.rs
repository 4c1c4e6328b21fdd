//! A tree as one architecture sees it: its stock rows, their sizes and the selector's inputs.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

use super::cpp::{Program, Value};
use super::edit::{Edited, Scope};
use super::row::{MAX_J, select};
use super::table::{Layout, Table};
use super::tuning::Width;
use super::{Arch, Limits, QuantType, Row, Rows, Setting, Tree, Vendor, arch};

/// The bytes of one column's activation block in shared memory (`block_q8_1_mmq`).
const ACTIVATION_BLOCK_BYTES: u32 = 144;

/// What one type's rows have in common.
#[derive(Clone, Debug)]
pub struct TypeRows {
    pub layout: Layout,
    /// Without and with fallback.
    pub rows: [Rows; 2],
    /// The activations are FP4 too (Blackwell). Upstream's code then reads a second table, for padding
    /// and write-back, so these rows keep their widths.
    pub native_fp4: bool,
    /// Shared memory for 32 rows of the weight tile.
    tile_bytes_per_32: u32,
}

#[derive(Clone, Debug)]
pub struct Target {
    pub arch: Arch,
    pub limits: Limits,
    /// The table that serves the architecture, then those that it falls back to.
    pub tables: Vec<Table>,
    /// Other generations' architectures that the same table serves, and whether each has matrix cores.
    pub shared_with: Vec<(Arch, bool)>,
    pub types: BTreeMap<QuantType, TypeRows>,
    pub matrix_cores: bool,
    /// What stock sizes J against in MUL_MAT_ID.
    pub moe_width: Width,
    /// Older trees pad MUL_MAT_ID's activations by the rows per token, not by n.
    pub moe_pads_by_tokens: bool,
    /// The first launch of either fallback variant sets the shared-memory limit of both.
    pub pairs_share_limit: bool,
}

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

impl TypeRows {
    /// `mmq_get_nbytes_shared`
    pub fn shared_bytes(&self, j: u32, setting: Setting) -> u32 {
        4 * j
            + setting.i / 32 * self.tile_bytes_per_32
            + (j * ACTIVATION_BLOCK_BYTES).next_multiple_of(4 * setting.nthreads)
    }
}

impl Target {
    pub fn new(tree: &Tree, arch: Arch, limits: Limits) -> Result<Target> {
        ensure!(
            tree.cuda_file("mmq-moe.cuh").is_err(),
            "{} has a moe.patch applied, and a sweep starts from stock; take it out with `mmq-tune apply RUN --llama-cpp DIR --revert`",
            tree.name()
        );
        let resolve = || Resolver::new(tree, tree.tables()?.into_iter().collect::<Result<_>>()?)?.target(arch, limits);
        resolve().with_context(|| format!("cannot read the MMQ tables of {}", tree.name()))
    }

    /// Whether the serving table is this generation's own, and so may be edited on one card's word.
    pub fn owns_table(&self) -> bool {
        self.shared_with.is_empty() || self.tables[0].name == self.arch.generation()
    }

    /// The stock rows of a type and class; none for a float type.
    pub fn stock(&self, ty: QuantType, fallback: bool) -> &Rows {
        static NONE: Rows = Rows::new();
        self.types.get(&ty).map_or(&NONE, |rows| &rows.rows[usize::from(fallback)])
    }

    pub fn shared_bytes(&self, ty: QuantType, j: u32, setting: Setting) -> u32 {
        self.types.get(&ty).map_or(0, |rows| rows.shared_bytes(j, setting))
    }

    pub fn fits(&self, ty: QuantType, j: u32, setting: Setting) -> bool {
        self.shared_bytes(ty, j, setting) <= self.limits.shared_per_block
    }

    pub fn native_fp4(&self, ty: QuantType) -> bool {
        self.types.get(&ty).is_some_and(|rows| rows.native_fp4)
    }

    /// The row that `mul_mat_q_switch_J` launches from `rows` for `width` columns.
    pub fn select(&self, ty: QuantType, fallback: bool, rows: &Rows, width: u32) -> Option<Row> {
        let of_type = self.types.get(&ty)?;
        let row = |j: u32| Row { fallback, j, setting: rows[&j] };
        let fits = |row: &Row| of_type.shared_bytes(row.j, row.setting) <= self.limits.shared_per_block;
        // The decision asks this millions of times, and the first choice nearly always fits.
        let first = select(rows.keys().copied(), width).map(row).filter(fits);
        first.or_else(|| select(rows.keys().copied().filter(|j| fits(&row(*j))), width).map(row))
    }

    /// The first n at which `rows` would launch a J further past the activation buffer's padding than stock does.
    ///
    /// Upstream pads by the largest J up to n, which can be less than the J that it launches.
    pub fn widens_padding_gap(&self, ty: QuantType, fallback: bool, rows: &Rows) -> Option<u32> {
        let gap = |rows: &Rows, n: u32, width: u32, pads_by_tokens: bool| {
            let padding = if pads_by_tokens { rows.range(..=n).next_back().map_or(0, |(j, _)| *j) } else { 0 };
            self.select(ty, fallback, rows, width).map_or(u32::MAX, |row| row.j.saturating_sub(padding))
        };
        let stock = self.stock(ty, fallback);
        // Past two of the widest tiles the padding is whole. A MoE's width is any value up to n.
        (1..=2 * MAX_J).find(|&n| {
            let narrowest = if self.moe_width == Width::Tokens { n } else { 1 };
            let wider = |width: u32, pads: bool| gap(rows, n, width, pads) > gap(stock, n, width, pads);
            wider(n, true) || (narrowest..=n).rev().step_by(8).any(|width| wider(width, self.moe_pads_by_tokens))
        })
    }
}
