//! Runs a tree's own host functions, to learn what each architecture gets of it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::cpp::{Program, Value};
use super::dialect::{self, Dialect};
use super::small_batches::SmallBatches;
use super::table::{self, Table};
use super::target::TypeRows;
use super::{Arch, Limits, Target, Tree, Vendor, arch};
use crate::domain::{MAX_J, QuantType, Rows, StreamK, Tuning, Width};

/// Whether a GPU has matrix cores for bf16. The lever that needs it reports a tree that lacks this function.
pub const HAS_BF16: &str = "bf16_mma_hardware_available";

/// A tree's parsed parts, to resolve several architectures from.
pub struct Resolver<'a> {
    tree: &'a Tree,
    pub(super) program: Program,
    /// The main table of each file that can be read.
    pub tables: Vec<Table>,
    /// What is wrong with each of the others.
    pub unreadable: Vec<anyhow::Error>,
}

impl<'a> Resolver<'a> {
    pub fn new(tree: &'a Tree) -> Result<Resolver<'a>> {
        let (tables, unreadable) = tree.tables()?.into_iter().partition_result();
        Ok(Resolver { tree, program: tree.program()?, tables, unreadable })
    }

    /// The function of the table that the tree's host code picks for `arch`.
    fn first_function(&self, arch: Arch) -> Result<String> {
        let name = |text: &str| Value::Name(text.to_owned());
        let arguments =
            [name("GGML_TYPE_Q4_0"), Value::Int(8), Value::Int(0), Value::Int(arch.cc()), name("GGML_PREC_Q8")];
        match self.program.call("ggml_cuda_mmq_get_config", &arguments)? {
            Value::Name(function) => Ok(function),
            _ => bail!("`ggml_cuda_mmq_get_config` in mmq.cuh names no table for {arch}"),
        }
    }

    /// The name and text of the file that defines `function`.
    fn file_of(&self, function: &str) -> Option<(&'a str, &'a str)> {
        let tree = self.tree;
        let mut files =
            tree.table_names().filter_map(|name| Some((name, tree.cuda_file(&table::file_name(name)).ok()?)));
        files.find(|(_, text)| {
            text.contains(function) && table::defined_functions(text).iter().any(|own| own == function)
        })
    }

    fn table(&self, function: &str) -> Result<Table> {
        if let Some(table) = self.tables.iter().find(|table| table.function == function) {
            return Ok(table.clone());
        }
        let (name, text) =
            self.file_of(function).with_context(|| format!("no mmq-config-*.cuh defines `{function}`"))?;
        Table::parse_function(name, text, function, &self.program)
    }

    /// The table that `arch` uses, then those behind it.
    pub fn chain(&self, arch: Arch) -> Result<Vec<Table>> {
        let (mut chain, mut next) = (Vec::<Table>::new(), Some(self.first_function(arch)?));
        while let Some(function) = next {
            ensure!(chain.iter().all(|table| table.function != function), "`{function}` falls back to itself");
            let table = self.table(&function)?;
            next = table.falls_back_to.clone();
            chain.push(table);
        }
        Ok(chain)
    }

    /// Whether an edit to `table`, which serves `own`, may reach `other`. Code that we cannot read is taken to use
    /// every table that it names, or could name.
    fn may_share(&self, table: &Table, own: Arch, other: Arch) -> bool {
        if let Ok(chain) = self.chain(other) {
            return chain.iter().any(|used| used.name == table.name);
        }
        let Ok(first) = self.first_function(other) else { return other.vendor() == own.vendor() };
        let (mut files, mut functions) = (BTreeSet::new(), vec![first]);
        while let Some(function) = functions.pop() {
            let Some((name, text)) = self.file_of(&function) else { continue };
            if files.insert(name) {
                functions.extend(table::mentioned_functions(text).into_iter().unique());
            }
        }
        files.contains(table.name.as_str())
    }

    pub fn matrix_cores(&self, arch: Arch) -> Result<bool> {
        Ok(self.program.call("use_mma_data_layout", &[Value::Int(arch.cc())])?.int()? != 0)
    }

    pub fn target(&self, arch: Arch, limits: Limits) -> Result<Target> {
        let chain = self.chain(arch)?;
        let mut shared_with = Vec::new();
        for other in arch::ALL.iter().filter(|other| other.generation() != arch.generation()) {
            if self.may_share(&chain[0], arch, *other) {
                shared_with.push((*other, self.matrix_cores(*other)?));
            }
        }
        let (matrix_cores, mut dialect) = (self.matrix_cores(arch)?, Dialect::of(self.tree)?);
        dialect.pairs_share_limit &= arch.vendor() == Vendor::Nvidia;
        dialect.has_few &= arch.vendor() == Vendor::Nvidia;
        let fills_stream_k = dialect::fills_stream_k(self.tree, arch);
        let mut fused = BTreeSet::new();
        let mut types = BTreeMap::new();
        for info in &self.tree.types {
            if let Some(mut rows) = self.type_rows(&chain, info.ty, matrix_cores)? {
                let settings = rows.plain.values_mut().chain(rows.fallback.values_mut());
                for setting in settings.filter(|one| fills_stream_k && one.splits_k() && one.occupancy > 1) {
                    setting.stream_k = StreamK::Filled;
                }
                types.insert(info.ty, rows);
                let fuses =
                    || self.program.call("ggml_cuda_mmq_fusion_supported", &[Value::Name(info.ty.enumerator())])?.int();
                if dialect.has_fusion && arch.vendor() == Vendor::Nvidia && matrix_cores && fuses()? != 0 {
                    fused.insert(info.ty);
                }
            }
        }
        Ok(Target {
            arch,
            limits,
            tables: chain,
            shared_with,
            types,
            matrix_cores,
            has_bf16: self.program.call(HAS_BF16, &[Value::Int(arch.cc())]).is_ok_and(|answer| answer != Value::Int(0)),
            dialect,
            fused,
            small_batches: SmallBatches::read(self.tree, arch, limits),
            fills_stream_k,
            standing: Tuning::new(),
            unreadable: BTreeMap::new(),
            moe_width: self.moe_width(arch, dialect).context("cannot understand MoE's width rule in mmq.cu")?,
        })
    }

    /// The rows that count for `ty`: the first entry of each key along the chain.
    pub(super) fn type_rows(&self, chain: &[Table], ty: QuantType, matrix_cores: bool) -> Result<Option<TypeRows>> {
        let enumerator = ty.enumerator();
        let mut first = BTreeMap::new();
        for entry in chain.iter().flat_map(|table| &table.entries).filter(|entry| entry.enumerator == enumerator) {
            first.entry((entry.fallback, entry.j)).or_insert(&entry.case);
        }
        let Some((_, layout)) = first.values().find_map(|case| case.as_ref()) else { return Ok(None) };
        let (mut plain, mut with_fallback) = (Rows::new(), Rows::new());
        for (&(fallback, j), case) in first.iter().filter(|((_, j), _)| *j <= MAX_J && j % 8 == 0) {
            let rows = if fallback { &mut with_fallback } else { &mut plain };
            rows.extend(case.as_ref().map(|(setting, _)| (j, *setting)));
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
        Ok(Some(TypeRows {
            layout: layout.clone(),
            plain,
            fallback: with_fallback,
            native_fp4,
            tile_bytes_per_32: 4 * ints as u32,
        }))
    }

    fn moe_width(&self, arch: Arch, dialect: Dialect) -> Result<Width> {
        let rule = dialect.moe_width_rule(self.tree)?;
        let mut matching = [0, 100, 150, 200, 300, 400].map(Width::from_percent).to_vec();
        for (n, used, experts) in [(9, 4, 32), (100, 8, 128), (1000, 2, 16), (2048, 10, 512)] {
            let variables = [
                ("cc", arch.cc()),
                ("ids", 1),
                ("ne11", 1),
                ("ne12", n.into()),
                ("n_expert_used", used.into()),
                ("ne02", experts.into()),
            ];
            let width = self.program.run(&rule, &variables)?.int()?;
            matching.retain(|rule| i64::from(rule.columns(n, used, experts)) == width);
        }
        matching.first().copied().context("it is neither n nor a multiple of the mean tokens per expert")
    }
}
