//! Finds the faults in a tree's tables, with no compiler.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use itertools::Itertools;

use super::dialect::FALLBACK_LIMIT;
use super::edit::Edited;
use super::resolver::Resolver;
use super::table::{Entry, Table, file_name};
use super::tree::cuda_path;
use super::{Arch, Tree, Vendor, arch, legal};
use crate::domain::{QuantType, Row};

/// What `check` found.
pub struct Lint {
    pub tables: usize,
    pub rows: usize,
    /// Each reads `file:line: reason`, with the file's path from the tree's root.
    pub faults: Vec<String>,
    /// What could not be checked, and why.
    pub unchecked: Vec<String>,
}

struct Linter<'a> {
    tree: &'a Tree,
    resolver: Resolver<'a>,
    pairs_share_limit: bool,
    /// Table, line and reason.
    faults: BTreeSet<(String, usize, String)>,
}

pub fn lint(tree: &Tree) -> Result<Lint> {
    let folder = format!("{}{}", tree.prefix, cuda_path(""));
    let resolver = Resolver::new(tree)?;
    let tables = resolver.tables.clone();
    let unreadable = resolver.unreadable.iter().map(|error| format!("{error:#}")).collect_vec();
    let mut lint = Lint {
        tables: tables.len() + unreadable.len(),
        rows: tables.iter().map(|table| table.entries.len()).sum(),
        faults: Vec::new(),
        unchecked: unreadable.iter().map(|error| format!("{folder}{error}; could not check this table")).collect(),
    };
    let pairs_share_limit = Edited::new(tree).has(FALLBACK_LIMIT);
    let mut linter = Linter { tree, resolver, pairs_share_limit, faults: BTreeSet::new() };
    tables.iter().for_each(|table| linter.keys_and_layouts(table));

    // Architectures that share tables, warp size and the kind of core share every rule.
    let mut seen = BTreeSet::new();
    let mut unresolved: BTreeMap<String, Vec<Arch>> = BTreeMap::new();
    for arch in arch::ALL {
        let chain = match linter.resolver.chain(*arch) {
            Ok(chain) => chain,
            Err(error) => {
                unresolved.entry(format!("{error:#}")).or_default().push(*arch);
                continue;
            }
        };
        let matrix_cores = linter.resolver.matrix_cores(*arch)?;
        if seen.insert((chain[0].function.clone(), arch.warp_size(), matrix_cores)) {
            linter.chain(*arch, matrix_cores, &chain, true);
        }
        for own in ["moe", "fused"].map(|table| format!("{}-{table}", arch.generation())) {
            tables
                .iter()
                .filter(|table| table.name == own)
                .for_each(|table| linter.chain(*arch, matrix_cores, std::slice::from_ref(table), false));
        }
    }
    for (reason, archs) in unresolved.iter().filter(|(reason, _)| !unreadable.contains(reason)) {
        lint.unchecked.push(format!("{reason}; could not check the rows of {}", archs.iter().join(", ")));
    }
    let lines =
        linter.faults.iter().map(|(table, line, reason)| format!("{folder}{}:{line}: {reason}", file_name(table)));
    lint.faults.extend(lines);
    Ok(lint)
}

impl Linter<'_> {
    fn fault(&mut self, table: &Table, line: usize, reason: String) {
        self.faults.insert((table.name.clone(), line, reason));
    }

    fn keys_and_layouts(&mut self, table: &Table) {
        let known: BTreeSet<String> = self.tree.types.iter().map(|info| info.ty.enumerator()).collect();
        let mut first_lines = BTreeMap::new();
        for entry in &table.entries {
            if !known.contains(&entry.enumerator) {
                self.fault(table, entry.line, format!("ggml.h has no type {}", entry.enumerator));
            }
            if let Some(first) = first_lines.get(&(&entry.enumerator, entry.j, entry.fallback)) {
                self.fault(
                    table,
                    entry.line,
                    format!("duplicate key: line {first} has the same type, J and fallback, and wins"),
                );
            } else {
                first_lines.insert((&entry.enumerator, entry.j, entry.fallback), entry.line);
            }
        }
        for (enumerator, entries) in table.entries.iter().into_group_map_by(|entry| &entry.enumerator) {
            self.layouts(table, enumerator, &entries);
        }
    }

    /// A type's layout is the one that most of its rows have, over all tables; Blackwell's FP4 rows have their own.
    fn layouts(&mut self, table: &Table, enumerator: &str, entries: &[&Entry]) {
        let layout =
            |entry: &Entry| entry.case.as_ref().map(|(_, layout)| (layout.sram.clone(), layout.k_vram.clone()));
        let native_fp4 = table.name.starts_with("blackwell") && enumerator.ends_with("FP4");
        let tables = self.resolver.tables.iter().filter(|other| !native_fp4 || other.name == table.name);
        let layouts =
            tables.flat_map(|other| &other.entries).filter(|entry| entry.enumerator == enumerator).filter_map(layout);
        let Some(((sram, k_vram), _)) =
            layouts.counts().into_iter().max_by_key(|(layout, count)| (*count, layout.clone()))
        else {
            return;
        };
        for entry in entries {
            let Some((own_sram, own_k_vram)) = layout(entry) else { continue };
            if own_sram != sram {
                self.fault(
                    table,
                    entry.line,
                    format!("sram_layout follows the type: {enumerator} has {sram}, not {own_sram}"),
                );
            }
            if own_k_vram != k_vram
                && self.resolver.program.number(&own_k_vram).ok() != self.resolver.program.number(&k_vram).ok()
            {
                self.fault(
                    table,
                    entry.line,
                    format!("K_vram follows the type: {enumerator} has {k_vram}, not {own_k_vram}"),
                );
            }
        }
    }

    /// Checks the rows that `arch` sees. A `complete` chain must serve every MMQ type.
    fn chain(&mut self, arch: Arch, matrix_cores: bool, chain: &[Table], complete: bool) {
        let host = self.tree.cuda_file("mmq.cuh").unwrap_or_default();
        for ty in self.tree.types.iter().map(|info| info.ty) {
            let enumerator = ty.enumerator();
            for table in chain {
                for entry in table.entries.iter().filter(|entry| entry.enumerator == enumerator) {
                    let Some((setting, _)) = entry.case else { continue };
                    let row = Row { fallback: entry.fallback, j: entry.j, setting };
                    for reason in legal::faults(arch, matrix_cores, ty, row) {
                        self.fault(table, entry.line, reason);
                    }
                }
            }
            let required = complete && host.contains(&format!("DECL_MMQ_CASE({enumerator})"));
            self.sizes(arch, matrix_cores, chain, ty, required);
        }
    }

    fn sizes(&mut self, arch: Arch, matrix_cores: bool, chain: &[Table], ty: QuantType, required: bool) {
        let enumerator = ty.enumerator();
        let mut of_type = chain.iter().flat_map(|table| table.entries.iter().map(move |entry| (table, entry)));
        let (table, line) =
            of_type.find(|(_, entry)| entry.enumerator == enumerator).map_or((&chain[0], 1), |(t, e)| (t, e.line));
        let rows = match self.resolver.type_rows(chain, ty, matrix_cores) {
            Ok(Some(rows)) => rows,
            Ok(None) if required => {
                return self.fault(table, line, format!("{ty} has no usable row, so MMQ aborts on it"));
            }
            Ok(None) => return,
            Err(error) => return self.fault(table, line, format!("{error:#}")),
        };
        for (set, words) in [(&rows.plain, "without"), (&rows.fallback, "with")] {
            if required && !legal::has_portable_row(&rows, set) {
                let kib = legal::portable_kib(&rows);
                self.fault(
                    table,
                    line,
                    format!("{ty} has no usable row {words} fallback: one must fit {kib} KiB of shared memory"),
                );
            }
        }
        if arch.vendor() != Vendor::Nvidia || !self.pairs_share_limit {
            return;
        }
        for (j, setting) in &rows.plain {
            let Some(with_fallback) = rows.fallback.get(j) else { continue };
            let (own, other) = (rows.shared_bytes(*j, *setting), rows.shared_bytes(*j, *with_fallback));
            let place = |table: &Table| {
                table.entry(&enumerator, *j, false).or(table.entry(&enumerator, *j, true)).map(|entry| entry.line)
            };
            if let Some((table, line)) =
                chain.iter().find_map(|table| Some((table, place(table)?))).filter(|_| own != other)
            {
                let reason = format!(
                    "{ty} at J = {j} needs {own} bytes of shared memory without fallback and {other} with it; \
                     launch_mul_mat_q sets both limits from one, so a launch can abort"
                );
                self.fault(table, line, reason);
            }
        }
    }
}
