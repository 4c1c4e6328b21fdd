//! Closes the loop: builds llama.cpp stock and patched, and compares their logits and tokens per second.

mod backend_ops;
mod blueprint;
mod builds;
mod cmake;
pub mod logits;
mod options;
mod perplexity;
mod plan;
mod programs;
mod random_model;
mod settings;
mod sources;
pub mod stamp;
mod subject;
mod timing;
mod uses;
mod weights;

use anyhow::{Context, Result};

use crate::cache::Part;
use crate::gpu;
use crate::journal::uses::TriedUse;
use crate::journal::verification::{BackendOps, Verification};
use crate::journal::{Record, Run};
use crate::note;
use crate::sweep::stored::Opened;
use builds::Sides;
use cmake::BACKEND_OPS;
use plan::Plan;

pub use builds::{Builds, INSTALLED, Purpose, Side};
pub use cmake::{FIT, SERVER, Unbuilt, check_tools};
pub use options::{Machine, Models, Options};
pub use programs::{Flags, Programs};
pub use settings::Settings;
pub use sources::Sources;
pub use subject::{Subject, stamp_of};
use timing::Timing;

pub struct Verified {
    /// One for each model.
    pub verifications: Vec<Verification>,
    pub patched: Programs,
}

/// Measures each model, adds it to the run's journal and report, and returns what it measured.
pub fn verify(options: &Options, arguments: Vec<String>) -> Result<Verified> {
    let (settings, timing) = (Settings::parse(&options.settings)?, options.timing()?);
    let mut opened = Opened::new(&options.run)?;
    let (plan, sources) = Plan::new(options, &opened, &settings, timing)?;

    let builds = options.machine.builds_for(&opened.run, options.purpose)?;
    let sides = builds.build_both(sources, &plan.flags)?;
    let _gpu = gpu::lock::reserve([&builds.device], note, || true);
    let (build_stamp, test_stamp) =
        (stamp::of_builds(&[&sides.stock, &sides.patched], &builds.device)?, stamp::of_tests(options, &plan.timing));
    let built = Built { options, arguments, plan: &plan, builds: &builds, sides, build_stamp, test_stamp };

    if let Some(same) = built.done_before(&opened.run) {
        return Ok(Verified { verifications: vec![same.clone()], patched: built.sides.patched });
    }
    let backend_ops = built.test_operations(&opened.run)?;
    let uses = built.try_uses(&opened.run)?;
    let mut verifications = Vec::new();
    for subject in &plan.subjects {
        let verification = built.measure(subject, backend_ops.clone(), uses.clone())?;
        opened.add([Record::Verified(verification.clone())], &plan.measured)?;
        verifications.push(verification);
    }
    Ok(Verified { verifications, patched: built.sides.patched })
}

/// A plan with both of its sides built.
struct Built<'a> {
    options: &'a Options,
    arguments: Vec<String>,
    plan: &'a Plan,
    builds: &'a Builds,
    sides: Sides<Programs>,
    build_stamp: String,
    test_stamp: String,
}

impl Built<'_> {
    fn is_build_of(&self, earlier: &Verification) -> bool {
        earlier.patches == self.plan.hashes && earlier.build_stamp.as_ref() == Some(&self.build_stamp)
    }

    /// `optimize` goes on where it stopped. Whoever runs `verify` again wants to measure again.
    fn done_before<'r>(&self, run: &'r Run) -> Option<&'r Verification> {
        let is_of_model = |one: &Verification| {
            let is_it = |subject: &Subject| subject.title() == one.model && subject.stamp() == one.model_stamp.as_ref();
            self.plan.subjects.iter().all(is_it)
        };
        let mut of_this_build =
            run.verifications.iter().filter(|one| self.is_build_of(one) && !one.uses.is_empty() && !one.server);
        let same = of_this_build.rfind(|one| one.test_stamp.as_ref() == Some(&self.test_stamp) && is_of_model(one));
        same.filter(|_| self.options.purpose == Purpose::Install)
    }

    /// A build that has passed `test-backend-ops` once does not run it again.
    fn test_operations(&self, run: &Run) -> Result<Option<BackendOps>> {
        let Some(source) = &self.plan.backend_ops_source else { return Ok(None) };
        let earlier = run.verifications.iter().filter(|one| self.is_build_of(one));
        if let Some(passed) = earlier.filter_map(|one| one.backend_ops.as_ref()).find(|ops| ops.passed == ops.total) {
            return Ok(Some(passed.clone()));
        }
        note(&format!("running {BACKEND_OPS}"));
        backend_ops::run(&self.sides.patched, source, &self.plan.touched_types, &self.plan.touched_operations).map(Some)
    }

    /// Nor are the unusual uses tried again on a build that has passed them.
    fn try_uses(&self, run: &Run) -> Result<Vec<TriedUse>> {
        if self.plan.uses.is_empty() {
            return Ok(Vec::new());
        }
        let mut earlier = run.verifications.iter().filter(|one| self.is_build_of(one)).map(|one| &one.uses);
        if let Some(passed) = earlier.find(|uses| !uses.is_empty() && uses.iter().all(|one| one.fault().is_none())) {
            return Ok(passed.clone());
        }
        note("trying the unusual uses");
        uses::try_all(&self.sides, &self.plan.uses)
    }

    fn measure(&self, subject: &Subject, backend_ops: Option<BackendOps>, uses: Vec<TriedUse>) -> Result<Verification> {
        let Built { options, plan, builds, sides, .. } = self;
        let (model, file) = (subject.title(), subject.file(&builds.cache.folder(Part::Models), &sides.stock)?);
        note(&format!("{model}: comparing logits"));
        let mut timing = plan.timing.clone();
        let logits = timing
            .shrink_to_fit(|timing| logits::compare(sides, &file, &timing.ubatches, options.tolerance))
            .context(model.clone())?;
        let tests = if logits.error <= logits.tolerance && options.purpose == Purpose::Evidence {
            timing.shrink_to_fit(|timing| timing.compare(sides, &file)).context(model.clone())?
        } else {
            Vec::new()
        };
        // Where the logits are stock's to the last bit, so are the predictions.
        let text = plan.text.as_ref().filter(|_| subject.has_real_weights() && logits.error > 0.0);
        let perplexity = text.map(|text| perplexity::compare(sides, &file, text, logits.ubatch)).transpose();
        Ok(Verification {
            arguments: self.arguments.clone(),
            model_stamp: subject.stamp().cloned(),
            settings: options.settings.clone(),
            card: builds.device.name.clone(),
            sources: plan.fingerprint.clone(),
            tree: Some(plan.tree.clone()),
            build_stamp: Some(self.build_stamp.clone()),
            test_stamp: Some(self.test_stamp.clone()),
            patches: plan.hashes.clone(),
            llama_bench: sides.stock.llama_bench,
            server: false,
            logits,
            tests,
            backend_ops,
            uses,
            perplexity: perplexity.context(model.clone())?,
            model,
        })
    }
}
