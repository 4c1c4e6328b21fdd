//! Joins the shards of a sweep into one run, and the runs of several cards into one journal.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::{Job, Run, Shard};

/// The report has room for this many.
const MAX_CARDS: usize = 8;

/// A run, and what to call it in an error.
pub struct Named {
    pub name: String,
    pub run: Run,
}

impl Named {
    fn shard(&self) -> Option<Shard> {
        self.run.jobs.last()?.shard
    }

    /// What all shards of one sweep have in common.
    fn whole_job(&self) -> Result<Job> {
        Ok(Job { shard: None, arguments: Vec::new(), tree: None, commit: None, ..self.run.last_job()?.clone() })
    }
}

/// The cards come in the order of their first runs.
pub fn merge(runs: Vec<Named>) -> Result<Run> {
    let mut by_card: Vec<Vec<Named>> = Vec::new();
    for Named { name, mut run } in runs {
        let others = std::mem::take(&mut run.others);
        for run in [run].into_iter().chain(others) {
            run.job().with_context(|| format!("cannot merge {name}"))?;
            let (card, named) = (run.header.card.title(), Named { name: name.clone(), run });
            match by_card.iter_mut().find(|group| group[0].run.header.card.title() == card) {
                Some(group) => group.push(named),
                None => by_card.push(vec![named]),
            }
        }
    }
    ensure!(by_card.len() <= MAX_CARDS, "{} cards are past the limit of {MAX_CARDS}; merge fewer", by_card.len());
    let mut cards = by_card.into_iter().map(join_shards);
    let Named { name, run: mut merged } = cards.next().context("name at least one run")??;
    for card in cards {
        let Named { name: other_name, run: mut other } = card?;
        let checked = merged.cards().try_for_each(|earlier| check_cards(earlier, &other));
        checked.with_context(|| format!("cannot merge {name} with {other_name}"))?;
        merged.of_models.append(&mut other.of_models);
        merged.refinements.append(&mut other.refinements);
        merged.verifications.append(&mut other.verifications);
        merged.costs.append(&mut other.costs);
        merged.others.push(other);
    }
    Ok(merged)
}

fn check_cards(first: &Run, other: &Run) -> Result<()> {
    let changed = first.header.sources.changed_files(&other.header.sources).join(", ");
    ensure!(changed.is_empty(), "they measured other sources ({changed}); sweep the same commit on both cards");
    ensure!(first.header.replay == other.header.replay, "one is a replay and the other was measured");
    ensure!(first.is_null_test() == other.is_null_test(), "one is a null test, whose rows are stock under other names");
    if first.header.card.arch.generation() == other.header.card.arch.generation() {
        check_points(first, other)?;
    }
    Ok(())
}

/// Cards that share one decision must have the same points.
pub fn check_points(first: &Run, other: &Run) -> Result<()> {
    let (a, b) = (&first.job()?.workload, &other.job()?.workload);
    for ty in a.types.iter().filter(|ty| b.types.contains(ty)) {
        ensure!(
            a.of_type(*ty).all_points() == b.of_type(*ty).all_points(),
            "they have other {ty} points; sweep both cards with the same models and ubatches"
        );
    }
    Ok(())
}

/// Fails unless they are two different shards of one sweep.
fn check_shards(a: &Named, b: &Named) -> Result<()> {
    let pair = format!("{} and {}", a.name, b.name);
    match (a.shard(), b.shard()) {
        (Some(x), Some(y)) if x == y => bail!("shard {x} is repeated, in {pair}; name each shard once"),
        (Some(x), Some(y)) if x.count != y.count => bail!("{pair} are shards {x} and {y} of two different splits"),
        (Some(_), Some(_)) => {}
        _ => bail!("{pair} are of one kind of card, and not shards of one sweep; keep one of them"),
    }
    if let Some(difference) = b.run.header.difference(&a.run.header) {
        bail!("beside {}, {} is a run {difference}; sweep it again like the other", a.name, b.name);
    }
    ensure!(a.run.header.replay == b.run.header.replay, "of {pair}, one is a replay and the other was measured");
    ensure!(a.whole_job()? == b.whole_job()?, "{pair} are shards of different sweeps; give all the same arguments");
    Ok(())
}

/// The runs of one card as one.
fn join_shards(mut runs: Vec<Named>) -> Result<Named> {
    runs.sort_by_key(|named| named.shard().map(|shard| shard.index));
    runs.iter().tuple_windows().try_for_each(|(a, b)| check_shards(a, b))?;
    let Some(count) = runs[0].shard().map(|shard| shard.count) else { return Ok(runs.remove(0)) };
    let missing = (1..=count).filter(|index| !runs.iter().any(|run| run.shard().is_some_and(|s| s.index == *index)));
    let missing = missing.map(|index| format!("{index}/{count}")).join(", ");
    ensure!(
        missing.is_empty(),
        "shard {missing} is missing for {}; sweep it, and name its folder too",
        runs[0].run.header.card.name
    );

    let (name, mut job) = (runs[0].name.clone(), runs[0].run.last_job()?.clone());
    (job.shard, job.arguments) = (None, without_flags(&job.arguments, &["--shard", "--out"]));
    let mut joined = Run::new(runs[0].run.header.clone());
    joined.jobs.push(job);
    for Named { name, mut run } in runs {
        let job = run.last_job()?.clone();
        for ty in job.own_types() {
            ensure!(run.is_done(&job, ty), "{name} has not finished {ty}; run its sweep again to resume it");
            joined.by_type.extend(run.by_type.remove_entry(&ty));
        }
    }
    Ok(Named { name, run: joined })
}

/// `arguments` without these flags and their values.
fn without_flags(arguments: &[String], flags: &[&str]) -> Vec<String> {
    let is_flag = |word: &str| flags.contains(&word.split('=').next().unwrap_or(word));
    let is_value = |index: usize| index > 0 && flags.contains(&arguments[index - 1].as_str());
    arguments
        .iter()
        .enumerate()
        .filter(|(index, word)| !is_flag(word) && !is_value(*index))
        .map(|(_, word)| word.clone())
        .collect()
}
