//! Reading our own patches back from a tree, on seeded random rules and random damage.

use itertools::Itertools;
use mmq_tune::domain::{Policy, Tuning, TypeTuning};
use mmq_tune::levers::{self, Space, Stock};
use mmq_tune::upstream::Tree;
use mmq_tune::upstream::checkout::Checkout;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use crate::support::model_gpu::{TREE, target};
use crate::support::patches::patches_of;

/// For each knob, two random rules that random types share.
fn random_rules(arch: &str, random: &mut Pcg64Mcg) -> Tuning {
    let target = target(&TREE, arch);
    let policy = levers::usable(&TREE, &target, &Policy::default()).0;
    let mut tuning = Tuning::new();
    for part in (Space { target: &target, policy: &policy }).parts() {
        for form in part.forms.iter().chain(&part.forms) {
            let mut rule = form.widest(*form.values.choose(random).unwrap());
            for bound in &form.bounds {
                if bound.is_required || random.random_bool(0.4) {
                    rule = rule.with_bound(bound.quantity, bound.comparison, bound.values.choose(random).copied());
                }
            }
            let share = random.random::<f64>();
            for ty in form.types.iter().filter(|_| random.random_bool(share)) {
                let own = tuning.entry(*ty).or_insert(TypeTuning::STOCK).rules.entry(form.knob.name).or_default();
                own.extend((!own.contains(&rule)).then(|| rule.clone()));
            }
        }
    }
    tuning
}

fn patched(arch: &str, tuning: &Tuning) -> Tree {
    let patches = patches_of(&TREE, &[(target(&TREE, arch), tuning.clone())]);
    let changes = Checkout::new(&TREE, &patches).changes(&patches.keys().copied().collect()).unwrap();
    let mut tree = TREE.clone();
    tree.files.extend(changes.into_iter().map(|(path, text)| (path.replacen("ggml/", "", 1), text.unwrap())));
    tree
}

#[test]
fn any_rules_are_read_back_as_they_were_written() {
    let mut random = Pcg64Mcg::seed_from_u64(1);
    for arch in ["sm_90", "sm_121", "gfx942", "gfx1100", "sm_130"].repeat(2) {
        let tuning = random_rules(arch, &mut random);
        let parsed: mmq_tune::upstream::Arch = arch.parse().unwrap();
        let read = Stock::new(patched(arch, &tuning)).target(parsed, parsed.nominal_limits()).unwrap();
        assert!(read.unreadable.is_empty(), "{arch}: {:?}", read.unreadable);
        assert_eq!(read.standing, tuning, "{arch}");
    }
}

#[test]
fn a_patch_that_has_lost_a_line_of_code_is_never_read_as_whole() {
    let mut random = Pcg64Mcg::seed_from_u64(2);
    let tuning = random_rules("sm_90", &mut random);
    let (whole, arch) = (patched("sm_90", &tuning), target(&TREE, "sm_90").arch);
    for file in ["src/ggml-cuda/mmq.cu", "src/ggml-cuda/ggml-cuda.cu"].repeat(6) {
        let mut lines = whole.files[file].split_inclusive('\n').collect_vec();
        let is_ours = |line: &&str| !TREE.files[file].contains(line.trim()) && !line.trim().starts_with("//");
        let lost = lines.remove(*lines.iter().positions(is_ours).collect_vec().choose(&mut random).unwrap());
        let mut damaged = whole.clone();
        damaged.files.insert(file.into(), lines.concat());
        // Without a line of types, a rule is still one, for other types.
        let is_as_before = |read: mmq_tune::upstream::Target| read.unreadable.is_empty() && read.standing == tuning;
        assert!(!Stock::new(damaged).target(arch, arch.nominal_limits()).is_ok_and(is_as_before), "{lost}");
    }
}
