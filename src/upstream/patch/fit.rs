//! Which patches a tree can take at all, found before any time is spent on their levers.

use strum::VariantArray;

use super::Patcher;
use crate::domain::{Kernel, Levers, Patch, QuantType, Rows, TableScope};
use crate::upstream::target::TypeRows;
use crate::upstream::tuning::{ClassTuning, DenseRule, DispatchRule, MoeRule, TypeTuning, Width};
use crate::upstream::{Target, Tree, Tuning};

/// A change of each kind, to one type.
fn sample(target: &Target) -> Tuning {
    let of_type = |(ty, stock): (&QuantType, &TypeRows)| {
        let rows: Rows = stock.rows[0].clone().into_iter().take(1).collect();
        let moe = MoeRule { width: Width::Tokens, rows: None, experts: 1..=1, max_n: 1, min_k: 1 };
        let class = ClassTuning { table: Some(rows), moe: Some(moe), dense: Some(DenseRule::ALL[0]) };
        let dispatch = vec![DispatchRule { kernel: Kernel::Blas, experts: None, size: 1..=1, n: 1..=1 }];
        (*ty, TypeTuning { classes: [class, ClassTuning::default()], dispatch })
    };
    target.types.iter().take(1).map(of_type).collect()
}

/// Takes the levers whose patch does not fit `tree` out of `levers`, and returns those patches with the reason.
pub fn drop_unfit(tree: &Tree, target: &Target, scope: TableScope, levers: &mut Levers) -> Vec<(Patch, String)> {
    Patcher { tree, target, tuning: &sample(target), scope }.drop_unfit(levers)
}

impl Patcher<'_> {
    /// The same, for the edits that this tuning needs.
    pub fn drop_unfit(&self, levers: &mut Levers) -> Vec<(Patch, String)> {
        let wanted = Patch::VARIANTS.iter().filter(|patch| levers.iter().any(|lever| lever.patch() == **patch));
        let unfit: Vec<_> =
            wanted.filter_map(|patch| Some((*patch, format!("{:#}", self.edited(&[*patch]).err()?)))).collect();
        levers.retain(|lever| unfit.iter().all(|(patch, _)| lever.patch() != *patch));
        unfit
    }
}
