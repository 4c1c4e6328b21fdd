//! `mmq-tune emit`

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use itertools::Itertools;

use crate::arguments::{List, flatten, named, words};
use crate::domain::{Patch, Policy, QuantType, TableScope};
use crate::emit;
use crate::journal::{Journal, Run, file};
use crate::sweep::conclude::{self, Basis};
use crate::sweep::merged::{lock_for, swept_policy, write_with_journal};
use crate::sweep::policy::PolicyOptions;
use crate::sweep::stored;
use crate::workload::type_names::{self, Types};

#[derive(clap::Args)]
pub struct Arguments {
    /// The output folder of a sweep
    run: PathBuf,
    /// Where the outputs go, with a copy of the journal [default: RUN]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The sources that were measured, if they have moved [default: where the journal says]
    #[arg(long, value_name = "DIR")]
    llama_cpp: Option<PathBuf>,
    /// Write the outputs for these of the run's types alone, or for those of a mix such as Q4_K_M [default: all]
    #[arg(long, value_name = "LIST", value_parser = words)]
    types: Vec<List<String>>,
    /// Write these of the decided patches alone, with a report of just them [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = |name: &str| named::<Patch>("patch", name))]
    only: Vec<Patch>,
    #[command(flatten)]
    policy: PolicyOptions,
}

pub fn run(Arguments { run: source, out, llama_cpp, types, only, policy }: Arguments) -> Result<ExitCode> {
    let beside = source.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    let (own_folder, journal) =
        if source.is_dir() { (source.as_path(), file::in_folder(&source)) } else { (beside, source.clone()) };
    let out = out.as_deref().unwrap_or(own_folder);
    let is_in_place = file::has_journal(out) && is_same_file(&journal, &file::in_folder(out));
    let _lock = is_in_place.then(|| Journal::lock_outputs(out)).transpose()?;

    let run = Run::open(&source)?;
    if !is_in_place {
        emit::check_folder(out)?;
    }
    let tree = conclude::measured_tree(&run, llama_cpp.as_deref(), None, &emit::read_patches(own_folder)?)?;
    let (basis, policy) = (Basis::new(&run, tree)?, policy.over(&swept_policy(&run)?));
    let policy = Policy { types: chosen_types(&run, &basis, policy.scope, &flatten(&types))?, only, ..policy };
    let summary = if is_in_place {
        conclude::write(&run, &basis, &policy, out, || stored::earlier(Some(&run), &basis.stock.found, out))?.summary
    } else {
        let (journal, held) = lock_for(&run, &basis, &policy, out)?;
        let has_nothing_more =
            |held: &Run| held.is_within(&run) && held.verifications.iter().all(|one| run.verifications.contains(one));
        ensure!(
            held.as_ref().is_none_or(has_nothing_more),
            "{} holds another run; choose another folder with --out",
            out.display()
        );
        write_with_journal(&run, &basis, &policy, out, &journal, held.as_ref())?
    };
    super::say(summary)?;
    Ok(ExitCode::SUCCESS)
}

/// The run's types that `names` stand for. There are none, which means all, without any name.
fn chosen_types(run: &Run, basis: &Basis, scope: TableScope, names: &[String]) -> Result<Vec<QuantType>> {
    if names.is_empty() {
        return Ok(Vec::new());
    }
    let done = basis.done_types(run, scope)?;
    let named = Types::new(&basis.stock.bare, &basis.targets[0]).select(names)?.types;
    let (present, absent): (Vec<QuantType>, Vec<QuantType>) = named.into_iter().partition(|ty| done.contains(ty));
    let is_asked_for = |ty: &QuantType| names.iter().any(|name| type_names::asks_for(name, *ty));
    ensure!(
        !present.is_empty() && !absent.iter().any(is_asked_for),
        "the run has no {}; choose --types among {}",
        absent.iter().join(", "),
        done.iter().join(", ")
    );
    Ok(present)
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    one.canonicalize().is_ok_and(|one| other.canonicalize().is_ok_and(|other| one == other))
}
