//! The things that we tune. Each patch has a folder with its knobs, its anchors and its C++.

mod audited;
mod changes;
mod cpp;
mod dense;
mod dequantize;
mod dispatch;
mod few;
mod files;
mod fused;
mod knob;
mod knobs;
mod mmvq;
pub mod model_knobs;
mod moe;
mod own_table;
mod part;
mod patcher;
mod predicate;
mod reach;
mod restack;
mod route;
mod rows;
mod site;
mod space;
mod standing;
mod stock;
mod table;

use anyhow::{Result, anyhow};

use crate::domain::{LeverName, Patch, Policy};
use crate::upstream::callers::Callers;
use crate::upstream::edit::Edited;
use crate::upstream::{Anchor, Target, Tree};

pub use audited::Audited;
pub use cpp::fill;
pub use knob::{Bound, Knob};
pub use knobs::{KNOBS, describe, knob, knob_named};
pub use part::{Part, RuleForm};
pub use patcher::Patcher;
pub use restack::restack;
pub use route::{FUSION_PERCENT, Route};
pub use rows::{Reach, RowSpace};
pub use site::MOST_NAMED_TYPES;
pub use space::Space;
use standing::{Mark, Standing};
pub use stock::Stock;
pub use table::tuned_table;

const ALL: [&dyn Lever; 8] = [
    &table::Table,
    &moe::Moe,
    &dense::Dense,
    &dispatch::Dispatch,
    &dequantize::Dequantize,
    &fused::Fused,
    &mmvq::Mmvq,
    &few::Few,
];

/// One patch, and the one or two [`LeverName`]s by which the user allows its changes.
trait Lever: Sync {
    fn patch(&self) -> Patch;

    /// Whether this GPU, on a tree of this age, has anything that `name` could tune.
    fn is_offered(&self, _name: LeverName, _space: &Space) -> bool {
        true
    }

    /// Fails if the tree has code that `name` must understand, and we could not.
    fn check(&self, _name: LeverName, _target: &Target) -> Result<()> {
        Ok(())
    }

    /// Every place in upstream's code that `name` relies on.
    fn anchors<'a>(&self, name: LeverName, target: &'a Target) -> Vec<Anchor<'a>>;

    /// The functions whose callers bring the operations that `name` reaches.
    fn callers(&self, name: LeverName) -> Vec<Callers>;

    /// Edits the harness's copy of the tree, so that it can run the candidates of `name`.
    fn instrument(&self, _name: LeverName, _target: &Target, _source: &mut Edited) -> Result<()> {
        Ok(())
    }

    /// Edits an audit's copy of the tree, which has any patches applied, so that it tells what `name` has it launch.
    fn observe(&self, _name: LeverName, _source: &mut Edited) -> Result<()> {
        Ok(())
    }

    /// Makes the edits of its patch, for one or more generations that all have something for it.
    fn edit(&self, generations: &[Patcher], source: &mut Edited) -> Result<()>;

    /// `None` if a merged patch needs no taking out.
    fn mark(&self) -> Option<Mark> {
        None
    }

    /// Undoes [`Lever::edit`] in a tree that has its mark.
    fn take_out(&self, _source: &mut Edited) -> Result<Standing> {
        Ok(Standing::default())
    }
}

fn lever_of(patch: Patch) -> &'static dyn Lever {
    ALL.into_iter().find(|lever| lever.patch() == patch).expect("every patch of a sweep has its lever in ALL")
}

/// A lever that was asked for, and whose anchors or callers are not what they were.
#[derive(Clone, Debug, PartialEq)]
pub struct LeftOut {
    pub lever: LeverName,
    pub reason: String,
}

impl std::fmt::Display for LeftOut {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the lever {} is left out: {}", self.lever, self.reason)
    }
}

/// `asked` with only the levers that work on this bare tree and GPU, and those that should work and do not.
pub fn usable(tree: &Tree, target: &Target, asked: &Policy) -> (Policy, Vec<LeftOut>) {
    let (space, source) = (Space { target, policy: asked }, Edited::new(tree));
    let (mut levers, mut left_out) = (Vec::new(), Vec::new());
    for &name in asked.levers.iter().filter(|name| lever_of(name.patch()).is_offered(**name, &space)) {
        let lever = lever_of(name.patch());
        let find_anchors =
            || lever.anchors(name, target).into_iter().try_for_each(|anchor| source.find(anchor).map(drop));
        let count_callers = || lever.callers(name).iter().try_for_each(|callers| callers.check(tree));
        let is_readable = target.unreadable.get(&name.patch()).map_or(Ok(()), |reason| Err(anyhow!("{reason}")));
        match is_readable
            .and_then(|()| lever.check(name, target))
            .and_then(|()| find_anchors())
            .and_then(|()| count_callers())
        {
            Ok(()) => levers.push(name),
            Err(error) => left_out.push(LeftOut { lever: name, reason: format!("{error:#}") }),
        }
    }
    (Policy { levers: levers.into_iter().collect(), ..asked.clone() }, left_out)
}

/// The tree that the harness and the candidates are built from. It serves every lever that works on it, asked for or
/// not, so that all sweeps of a tree share one cache.
pub fn instrumented<'a>(tree: &'a Tree, target: &Target) -> Result<Edited<'a>> {
    let mut source = Edited::new(tree);
    for name in usable(tree, target, &Policy::default()).0.levers {
        lever_of(name.patch()).instrument(name, target, &mut source)?;
    }
    Ok(source)
}
