//! Gives MUL_MAT_ID, or the fused kernel, a table of its own.
//!
//! MMQ's kernels are `static`, so a source file that sees another table gets kernels of its own. One such file holds
//! the rows of all types. It instantiates nothing in a build for other GPUs.

use anyhow::Result;
use itertools::Itertools;

use super::{Patcher, cpp};
use crate::domain::RowTable;
use crate::upstream::Anchor;
use crate::upstream::edit::Edited;
use crate::upstream::table::{RowEdit, Table, file_name};

/// Where a table's lines go. Two tables have different places, so that their patches apply in any order.
pub struct Places {
    /// The new header is included after this line of `mmq.cu`.
    pub header: Anchor<'static>,
    /// The table is included before this line of `mmq.cuh`.
    pub table: Anchor<'static>,
    /// The lookups go before these lines of the host's and the device's `ggml_cuda_mmq_get_config`.
    pub host_lookup: Anchor<'static>,
    pub device_lookup: Anchor<'static>,
}

impl Places {
    pub fn anchors(&self) -> [Anchor<'static>; 4] {
        [self.header, self.table, self.host_lookup, self.device_lookup]
    }
}

/// Adds the table, its source file and its header. `purpose` says in a few words what they are for.
pub fn add(patcher: &Patcher, which: RowTable, purpose: &str, places: &Places, source: &mut Edited) -> Result<()> {
    let (target, arch) = (patcher.target, patcher.target.arch);
    let no_row = format!("{}(GGML_TYPE_COUNT, J, fallback)", target.tables[0].function);
    let table = Table::empty(&format!("{}-{which}", arch.generation()), &no_row, None);
    let rows = patcher.rows(which).into_iter().map(|(ty, row)| RowEdit::set(ty, row, &target.types[&ty].layout));
    // A type has only a few rows here, so no blank line sets it off.
    source.write(&file_name(&table.name), table.render(&rows.collect_vec()).replace("\n\n", "\n"));

    let switch = format!("GGML_CUDA_MMQ_{}", which.to_string().to_uppercase());
    let (vendor_test, is_wanted) = arch.build_test();
    let fields = [
        ("NAME", &*which.to_string()),
        ("PURPOSE", purpose),
        ("SWITCH", &switch),
        ("TABLE", &table.function),
        ("VENDOR", vendor_test),
        ("WANTED", &is_wanted),
        ("ARGUMENTS", &target.dialect.template_arguments(false, which == RowTable::Fused)),
    ];
    source.write(&format!("mmq-{which}.cuh"), cpp::fill(include_str!("own_table.cuh.in"), &fields));
    source.write(&format!("mmq-{which}.cu"), cpp::fill(include_str!("own_table.cu.in"), &fields));
    source.insert_after(places.header, &format!("#include \"mmq-{which}.cuh\""))?;

    source.insert_before(
        places.table,
        &format!("#ifdef {switch}\n#include \"{}\"\n#endif // {switch}", file_name(&table.name)),
    )?;
    let lookup = format!("if (type != GGML_TYPE_COUNT) {{\n    return {}(type, J, fallback);\n}}", table.function);
    source.insert_before(places.host_lookup, &format!("#ifdef {switch}\n{lookup}\n#endif // {switch}"))?;
    let device = format!(
        "#if defined({switch}) && {}\n    {}\n#elif defined({switch})\n    \
         type = GGML_TYPE_COUNT; // No kernels for other architectures.\n#endif // defined({switch})",
        arch.device_test(),
        lookup.replace('\n', "\n    ")
    );
    source.insert_before(places.device_lookup, &device)
}
