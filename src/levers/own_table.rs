//! Gives MUL_MAT_ID, or the fused kernel, a table of its own for each generation.
//!
//! MMQ's kernels are `static`, so a source file that sees another table gets kernels of its own. One such file holds
//! the rows of all types and generations. It instantiates no kernel in a build for other GPUs.

use anyhow::{Context, Result};
use itertools::Itertools;

use super::standing::{Standing, StandingRow};
use super::{Patcher, cpp};
use crate::domain::{Row, RowTable};
use crate::upstream::edit::{Edited, indented};
use crate::upstream::table::{RowEdit, Table, file_name};
use crate::upstream::trace::Trace;
use crate::upstream::{Anchor, Arch};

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

/// One generation's table.
struct Own {
    arch: Arch,
    table: Table,
}

impl Own {
    fn look_up(&self) -> String {
        format!("{}(type, J, fallback)", self.table.function)
    }
}

/// The macro under which `mmq.cuh` takes these tables.
fn switch(which: RowTable) -> String {
    format!("GGML_CUDA_MMQ_{}", which.to_string().to_uppercase())
}

/// Adds the tables, their source file and its header. `purpose` says in a few words what they are for.
pub fn add(
    generations: &[Patcher],
    which: RowTable,
    purpose: &str,
    places: &Places,
    source: &mut Edited,
) -> Result<()> {
    let with_rows = generations.iter().filter(|patcher| !patcher.rows(which).is_empty());
    let tables = with_rows.map(|patcher| write_table(patcher, which, source)).collect_vec();
    let (dialect, switch) = (generations[0].target.dialect, switch(which));
    let arguments = dialect.template_arguments(false, which == RowTable::Fused);
    let launch_if_built = |own: &Own| {
        let is_built = own.arch.build_test().map_or(String::new(), |test| format!("{test} && "));
        let has_row = format!("{}(ggml_type(type), J, fallback).type == type", own.table.function);
        let launch = format!("return launch_mul_mat_q<ggml_type(type), J, fallback{arguments}>(ctx, args, stream);");
        cpp::in_builds_of_vendor(own.arch, &format!("if constexpr ({is_built}{has_row}) {{\n    {launch}\n}}"))
    };
    let launches = indented(&tables.iter().map(launch_if_built).join("\n"), "        ");
    // The audit of a type without rows has the other types' rules, and so a file with no table.
    let has_table = tables.iter().map(|own| own.arch.generation_test()).pad_using(1, |_| "false".into()).join(" || ");
    let fields = [
        ("NAME", &*which.to_string()),
        ("PURPOSE", purpose),
        ("SWITCH", &switch),
        ("HAS_TABLE", &has_table),
        ("LAUNCHES", launches.trim_end()),
        ("PRECISION", if dialect.has_precision { ", GGML_PREC_Q8" } else { "" }),
    ];
    source.write(&format!("mmq-{which}.cuh"), cpp::fill(include_str!("own_table.cuh.in"), &fields));
    source.write(&format!("mmq-{which}.cu"), cpp::fill(include_str!("own_table.cu.in"), &fields));
    source.insert_after(places.header, &format!("#include \"mmq-{which}.cuh\""))?;
    look_up_under(&switch, &tables, places, source)
}

fn write_table(patcher: &Patcher, which: RowTable, source: &mut Edited) -> Own {
    let (target, arch) = (patcher.target, patcher.target.arch);
    // The last table is upstream's, whether or not `table.patch` has put one in front.
    let no_row = format!("{}(GGML_TYPE_COUNT, J, fallback)", target.tables[target.tables.len() - 1].function);
    let table = Table::empty(&format!("{}-{which}", arch.generation()), &no_row, None);
    let rows = patcher.rows(which).into_iter().map(|(ty, row)| RowEdit::set(ty, row, &target.types[&ty].layout));
    // A type has only a few rows here, so no blank line sets it off.
    source.write(&file_name(&table.name), table.render(&rows.collect_vec()).replace("\n\n", "\n"));
    Own { arch, table }
}

/// Has `mmq.cuh` include `tables`, and take them where the macro `switch` is defined.
fn look_up_under(switch: &str, tables: &[Own], places: &Places, source: &mut Edited) -> Result<()> {
    let under_switch = |lines: String| format!("#ifdef {switch}\n{lines}\n#endif // {switch}");
    let include = |own: &Own| format!("#include \"{}\"", file_name(&own.table.name));
    source.insert_before(places.table, &tables.iter().map(include).join("\n"))?;

    let on_host = |own: &Own| format!("if ({}) {{\n    return {};\n}}", own.arch.generation_test(), own.look_up());
    source.insert_before(places.host_lookup, &under_switch(tables.iter().map(on_host).join("\n")))?;

    let on_device = |own: &Own| {
        let lookup = format!("if (type != GGML_TYPE_COUNT) {{\n    return {};\n}}", own.look_up());
        format!("defined({switch}) && {}\n{}", own.arch.device_test(), indented(&lookup, "    "))
    };
    let others = format!("defined({switch})\n    type = GGML_TYPE_COUNT; // No kernels for other architectures.\n");
    let branches = tables.iter().map(on_device).chain([others]).join("#elif ");
    source.insert_before(places.device_lookup, &format!("#if {branches}#endif // defined({switch})"))
}

/// Takes out all that [`add`] has added, and puts the rows into `standing`.
pub fn take_out(which: RowTable, source: &mut Edited, standing: &mut Standing) -> Result<()> {
    let (program, ending) = (source.tree.program()?, format!("-{which}.cuh"));
    let mut includes = Vec::new();
    for file in source.names() {
        let Some(generation) = file.strip_prefix("mmq-config-").and_then(|name| name.strip_suffix(&ending)) else {
            continue;
        };
        let arch =
            Arch::of_generation(generation).with_context(|| format!("{file} is for no generation that we know"))?;
        for entry in Table::parse(&format!("{generation}-{which}"), source.text(&file)?, &program)?.entries {
            let ty = source.tree.type_named(&entry.enumerator);
            let (ty, (setting, _)) =
                ty.zip(entry.case).with_context(|| format!("{file}:{}: this is no row", entry.line))?;
            standing.rows.push(StandingRow {
                arch,
                ty,
                table: which,
                row: Row { fallback: entry.fallback, j: entry.j, setting },
            });
        }
        source.remove_file(&file);
        includes.push(format!("#include \"{file}\""));
    }
    let (header, switch) = (format!("mmq-{which}.cuh"), switch(which));
    source.remove_file(&header);
    source.remove_file(&format!("mmq-{which}.cu"));
    source.take_out("mmq.cu", &[Trace::Statement(&format!("#include \"{header}\""))])?;
    let lookups = [format!("#ifdef {switch}"), format!("#if defined({switch})")];
    source.take_out("mmq.cuh", &lookups.iter().chain(&includes).map(|start| Trace::Statement(start)).collect_vec())
}
