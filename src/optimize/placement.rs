//! How our driver runs a model. It has one GPU, so llama.cpp is asked what fits there.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::rounds::Timer;
use crate::note;
use crate::verify::{FIT, Programs, Settings};
use crate::workload::first_layers::FirstLayers;

/// The largest batch that `refine` and the check of the logits run.
const LARGEST_BATCH: u32 = 2048;
/// Enough to have each kind of layer of the usual models.
const MOST_FIRST_LAYERS: u64 = 8;

/// A model's file, and the settings for it.
pub struct Placed {
    pub file: PathBuf,
    pub settings: Vec<String>,
}

pub struct Placer<'a> {
    pub timer: &'a Timer<'a>,
    /// Stock, with the one GPU in sight.
    pub stock: Programs,
}

impl Placer<'_> {
    /// With the rest on the CPU.
    pub fn whole(&self) -> Placed {
        let (file, mut settings) = (self.timer.served.file.clone(), self.settings());
        if self.timer.devices.len() > 1 {
            settings = Settings::without_places(&settings);
        }
        if let Some(places) = self.fit(&file, &settings) {
            settings = [Settings::without_places(&settings), places].concat();
        }
        Placed { file, settings }
    }

    /// The model, or else as many of its first layers as fit, which are written into `folder`.
    /// The CPU's share of a step would vary by more than a kernel gains.
    pub fn gpu_part(&self, folder: &Path) -> Result<Placed> {
        let (served, settings) = (&self.timer.served, Settings::without_places(&self.settings()));
        // A server runs it too, with the owner's context.
        let context = Settings::parse(&served.line.shared_words())?.context().unwrap_or(0).max(self.context());
        let for_both = [settings.clone(), vec!["-c".into(), context.to_string()]].concat();
        let fits = |file: &Path| self.fit(file, &for_both).is_some_and(|places| places == ["-ngl", "-1"]);
        if fits(&served.file) {
            return Ok(Placed { file: served.file.clone(), settings });
        }
        for layers in (1..=MOST_FIRST_LAYERS).rev() {
            let Some(first) = FirstLayers::of(&served.file, layers)? else { continue };
            let file = folder.join(format!("{}-first-{layers}-layers.gguf", served.name));
            let failure = || format!("cannot write {}; free some space, or pass --cache DIR", file.display());
            first.write_outline(&file).with_context(failure)?;
            if fits(&file) {
                note(&format!("{}: its first {layers} layers fit the GPU", served.name));
                first.write_weights(&file).with_context(failure)?;
                return Ok(Placed { file, settings });
            }
        }
        Ok(self.whole())
    }

    /// The driver's.
    fn context(&self) -> u32 {
        self.timer.depth() + LARGEST_BATCH
    }

    /// The owner's, with the driver's context.
    fn settings(&self) -> Vec<String> {
        let ([keys, values], context) = (self.timer.cache, self.context());
        let own = ["-ctk", &keys.to_string(), "-ctv", &values.to_string(), "-c", &context.to_string()];
        [self.timer.served.line.shared_words(), own.map(String::from).into()].concat()
    }

    /// The settings that say where the weights go. `None` if llama.cpp cannot load the file, or if `settings` have
    /// placed the weights and leave less room than it likes.
    ///
    /// It sets room aside for the logits of a whole ubatch, which our driver has not. So its usual ubatch leaves enough.
    fn fit(&self, file: &Path, settings: &[String]) -> Option<Vec<String>> {
        let model = ["-m".to_owned(), file.display().to_string()];
        let output = self.stock.output(FIT, settings.iter().chain(&model)).ok()?;
        let words = shlex::split(&String::from_utf8_lossy(&output.stdout)).filter(|_| output.status.success())?;
        Some(Settings::places(&words))
    }
}
