//! Builds candidate rows into modules.
//!
//! Parsing the headers takes as long as compiling five kernels, and a module can hold only one row per type, J and
//! fallback. So all types put their rows into one queue, and a core that comes free fills a module from it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Sender, channel};

use anyhow::{Context, Result, anyhow};
use itertools::Itertools;

use super::{Builder, KernelKey, Language, Rejected, overlay};
use crate::digest::digest;
use crate::domain::{Candidate, QuantType, Resources, Row};
use crate::turns::{self, lock};
use crate::upstream::edit::Edited;
use crate::upstream::table::{RowEdit, file_name};

/// The work in one module, in [`cost`]s: at least what is worth a parse, and at most what keeps no type waiting long.
const MODULE_COST: [u32; 2] = [500, 2800];

/// A candidate's module and resources, or the compiler's complaint.
pub type BuiltRow = Result<(PathBuf, Resources), String>;

/// A kernel that a thread is waiting for.
pub(super) struct Order {
    ty: QuantType,
    kernel: Candidate,
    /// The kernel's.
    row: Row,
    reply: Sender<Result<(Candidate, BuiltRow)>>,
}

/// Roughly in proportion to the time to compile it. Stream-k has the tile loop twice.
fn cost(row: Row) -> u32 {
    (row.j + 32) << u32::from(row.setting.splits_k())
}

/// The two fallback variants of a J share a module only with equal threads and I, since the first
/// launch of either sets the shared-memory limit of both.
fn clash(a: &Order, b: &Order) -> bool {
    let size = |order: &Order| (order.row.setting.nthreads, order.row.setting.i);
    (a.ty, a.row.j) == (b.ty, b.row.j) && (a.row.fallback == b.row.fallback || size(a) != size(b))
}

fn key(ty: QuantType, kernel: Candidate) -> String {
    format!("{ty}-{kernel}-{}", digest(overlay::own_texts("rows.cu")))
}

impl Builder<'_> {
    /// Builds the kernels of those `candidates` that have a row, unless the cache has them. `progress` hears how many
    /// more are done, and can end the build with an error.
    pub fn rows(
        &self,
        ty: QuantType,
        candidates: &[Candidate],
        progress: &(dyn Fn(usize) -> Result<()> + Sync),
    ) -> Result<BTreeMap<Candidate, BuiltRow>> {
        let kernels = candidates.iter().map(|candidate| candidate.compiled()).unique().collect_vec();
        let mut built: BTreeMap<Candidate, BuiltRow> =
            kernels.iter().filter_map(|kernel| Some((*kernel, Ok(self.cache.get(&key(ty, *kernel))?)))).collect();
        progress(built.len())?;
        let (reply, replies) = channel();
        let missing = kernels.into_iter().filter(|kernel| !built.contains_key(kernel)).collect_vec();
        let orders =
            missing.iter().filter_map(|&kernel| Some(Order { ty, kernel, row: kernel.row()?, reply: reply.clone() }));
        lock(&self.queue).extend(orders);
        drop(reply);

        let serve = |_| loop {
            let _turn = self.cores.take(self.rank(ty) + 1);
            let orders = self.next_module(ty);
            if orders.is_empty() {
                return;
            }
            self.fill(&orders, progress);
        };
        turns::each(0..missing.len().min(self.jobs), serve);
        built.extend(replies.into_iter().collect::<Result<Vec<_>>>()?);
        Ok(candidates
            .iter()
            .filter_map(|candidate| Some((*candidate, built.get(&candidate.compiled())?.clone())))
            .collect())
    }

    /// Takes a module's worth off the queue, leaving work for the other cores, which may be free before this one is.
    /// None if `ty` has no more rows there.
    fn next_module(&self, ty: QuantType) -> Vec<Order> {
        let mut queue = lock(&self.queue);
        if queue.iter().all(|order| order.ty != ty) {
            return Vec::new();
        }
        let share = queue.iter().map(|order| cost(order.row)).sum::<u32>() / self.jobs as u32;
        let (mut room, mut taken) = (share.clamp(MODULE_COST[0], MODULE_COST[1]), Vec::new());
        // The J with the most rows go first, so that none is left to need many modules of its own.
        let rivals = queue.iter().counts_by(|order| (order.ty, order.row.j));
        queue.sort_by_key(|Order { ty: own, row, .. }| {
            (*own != ty, self.rank(*own), std::cmp::Reverse(rivals[&(*own, row.j)]), row.setting.nthreads, row.setting)
        });
        for order in std::mem::take(&mut *queue) {
            if room > 0 && !taken.iter().any(|other| clash(&order, other)) {
                room = room.saturating_sub(cost(order.row));
                taken.push(order);
            } else {
                queue.push(order);
            }
        }
        taken
    }

    /// Answers every order. A row that does not compile must not take the others of its module with it.
    fn fill(&self, orders: &[Order], progress: &dyn Fn(usize) -> Result<()>) {
        let built = progress(0).and_then(|()| self.module(orders)).map_err(|error| error.downcast::<Rejected>());
        if matches!(built, Err(Ok(_))) && orders.len() > 1 {
            return orders.chunks(orders.len().div_ceil(2)).for_each(|half| self.fill(half, progress));
        }
        _ = progress(orders.len());
        for (index, Order { kernel, reply, .. }) in orders.iter().enumerate() {
            _ = reply.send(match &built {
                Ok((path, resources)) => Ok((*kernel, Ok((path.clone(), resources[index].clone())))),
                Err(Ok(Rejected(complaint))) => Ok((*kernel, Err(complaint.clone()))),
                Err(Err(error)) => Err(anyhow!("{error:#}")),
            });
        }
    }

    fn module(&self, orders: &[Order]) -> Result<(PathBuf, Vec<Resources>)> {
        let rows = orders.iter().map(|order| (order.ty, order.kernel)).collect_vec();
        let of_type = |ty: &QuantType| self.target.types.get(ty).with_context(|| format!("{ty} has no MMQ rows"));
        let edits: Vec<RowEdit> = orders
            .iter()
            .map(|Order { ty, row, .. }| of_type(ty).map(|of| RowEdit::set(*ty, *row, &of.layout)))
            .try_collect()?;
        let fp4 =
            rows.iter().filter(|(ty, _)| self.target.native_fp4(*ty)).map(|(ty, _)| ty.enumerator()).collect_vec();
        let mut source = self.source.clone();
        // With no other rows in sight, the other fallback variant of each J compiles to a stub.
        // Native FP4 kernels also read the table behind their own, so that one keeps the type.
        for (depth, table) in self.target.tables.iter().enumerate() {
            let emptied = table.filtered(|entry| depth > 0 && fp4.contains(&entry.enumerator));
            source.write(&file_name(&table.name), emptied.render(if depth == 0 { &edits } else { &[] }));
        }
        self.export_rows(&mut source, &rows);

        let folder = overlay::write(&source)?;
        let log = self.compile(folder.path(), &overlay::own_path("rows.cu"), Language::GpuRows, "rows", "rows.o")?;
        self.link(folder.path(), &["rows.o".into()], false, "rows.so")?;
        let module = folder.path().join("rows.so");
        let resources = self.resources(&module, &log, &rows)?;
        let path = self.cache.put(&module, rows.iter().map(|(ty, kernel)| key(*ty, *kernel)).zip(&resources))?;
        Ok((path, resources))
    }

    /// Has `rows.cu` hand out these kernels.
    pub(super) fn export_rows(&self, source: &mut Edited, kernels: &[(QuantType, Candidate)]) {
        let lines = kernels.iter().filter_map(|(ty, kernel)| {
            let (Row { j, fallback, .. }, fused) = (kernel.row()?, kernel.is_fused());
            let rest = self.target.dialect.template_arguments(self.target.native_fp4(*ty), fused);
            Some(format!("MT_ROW({}, {j}, {fallback}, {fused}, {rest})\n", ty.enumerator()))
        });
        source.write("rows.inc", lines.collect());
    }

    pub(super) fn resources(
        &self,
        module: &Path,
        log: &str,
        kernels: &[(QuantType, Candidate)],
    ) -> Result<Vec<Resources>> {
        let found = self.compiler.resources(module, log)?;
        let mut resources = Vec::new();
        for (ty, kernel) in kernels {
            let type_id = self.tree.type_info(*ty)?.id;
            let key = kernel.row().map(|Row { j, fallback, .. }| KernelKey {
                type_id,
                j,
                fallback,
                fused: kernel.is_fused(),
            });
            resources.push(
                key.and_then(|key| found.get(&key))
                    .with_context(|| format!("{ty} {kernel} compiled to no kernel"))?
                    .clone(),
            );
        }
        Ok(resources)
    }
}
