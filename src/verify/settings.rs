//! The user's own settings of llama.cpp, which follow `--`. Its programs spell them differently, so we read them.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use regex::Regex;

use crate::domain::QuantType;
use crate::journal::verification::Deep;
use crate::names;
use crate::upstream::Tree;

const MAX_TOKENS: u32 = 1 << 24;
const MAX_THREADS: u32 = 4096;
const MAX_OVERRIDES: usize = 1024;

/// The names of a layer's experts, after `blk.N`.
const EXPERTS: &str = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps";
const CPU: &str = "CPU";

/// The types that llama.cpp takes for its cache of keys and values.
const CACHE_TYPES: [&str; 10] = ["f32", "f16", "bf16", "f8_e4m3", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"];

#[derive(Clone, Copy)]
enum Flag {
    GpuLayers,
    CpuMoeLayers,
    CpuMoe,
    Override,
    FlashAttention,
    KeyType,
    ValueType,
    NoKvOffload,
    Depth,
    Context,
    Threads,
}

impl Flag {
    fn is_place(self) -> bool {
        matches!(self, Flag::GpuLayers | Flag::CpuMoeLayers | Flag::CpuMoe | Flag::Override)
    }
}

/// Each with the spelling that we write, and then its others.
const FLAGS: [(Flag, &[&str]); 11] = [
    (Flag::GpuLayers, &["-ngl", "--n-gpu-layers", "--gpu-layers"]),
    (Flag::CpuMoeLayers, &["--n-cpu-moe", "-ncmoe"]),
    (Flag::CpuMoe, &["--cpu-moe", "-cmoe"]),
    (Flag::Override, &["-ot", "--override-tensor"]),
    (Flag::FlashAttention, &["-fa", "--flash-attn"]),
    (Flag::KeyType, &["-ctk", "--cache-type-k"]),
    (Flag::ValueType, &["-ctv", "--cache-type-v"]),
    (Flag::NoKvOffload, &["-nkvo", "--no-kv-offload"]),
    (Flag::Depth, &["-d", "--n-depth"]),
    (Flag::Context, &["-c", "--ctx-size"]),
    (Flag::Threads, &["-t", "--threads"]),
];

/// The tensors whose names match go into that buffer.
#[derive(Clone, Debug)]
struct Override {
    pattern: String,
    buffer: String,
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    gpu_layers: Option<u32>,
    /// So many of the first layers keep their experts on the CPU.
    cpu_moe_layers: u32,
    overrides: Vec<Override>,
    flash_attention: Option<bool>,
    key_type: Option<QuantType>,
    value_type: Option<QuantType>,
    keeps_cache_on_cpu: bool,
    /// The tokens that are in the context before a test begins.
    pub depth: u32,
    context: Option<u32>,
    threads: Option<u32>,
}

fn number(text: &str, most: u32) -> Result<u32> {
    text.trim()
        .parse()
        .ok()
        .filter(|number| *number <= most)
        .with_context(|| format!("pass one number from 0 to {most}"))
}

fn switch(text: &str) -> Result<Option<bool>> {
    match text.to_lowercase().as_str() {
        "on" | "1" | "true" | "enabled" => Ok(Some(true)),
        "off" | "0" | "false" | "disabled" => Ok(Some(false)),
        "auto" | "-1" => Ok(None),
        _ => bail!("pass on, off or auto"),
    }
}

fn cache_type(text: &str) -> Result<QuantType> {
    let name = CACHE_TYPES.iter().find(|name| name.eq_ignore_ascii_case(text));
    name.with_context(|| format!("pass one of {}", CACHE_TYPES.join(", ")))?.parse()
}

impl Override {
    fn parse(text: &str) -> Result<Override> {
        let (pattern, buffer) = text.rsplit_once('=').context("write PATTERN=BUFFER, such as exps=CPU")?;
        // llama.cpp can look ahead, and our library cannot.
        let plain = pattern.replace("(?!", "(?:").replace("(?=", "(?:");
        Regex::new(&plain).context("the pattern is no regular expression")?;
        Ok(Override {
            pattern: pattern.to_owned(),
            buffer: if buffer.eq_ignore_ascii_case(CPU) { CPU } else { buffer }.to_owned(),
        })
    }

    fn to_word(&self) -> String {
        format!("{}={}", self.pattern, self.buffer)
    }
}

fn flag_named(name: &str) -> Option<Flag> {
    FLAGS.iter().find(|(_, names)| names.contains(&name.replace('_', "-").as_str())).map(|(flag, _)| *flag)
}

/// The flags among `words` that are wanted, with their values. They are in llama-server's spelling.
fn picked(words: &[String], is_wanted: impl Fn(Flag) -> bool) -> Vec<String> {
    positions(words, is_wanted).into_iter().map(|index| words[index].clone()).collect()
}

/// Those of the wanted flags, and of their values.
fn positions(words: &[String], is_wanted: impl Fn(Flag) -> bool) -> Vec<usize> {
    let with_value = |(index, word): (usize, &String)| {
        let flag = flag_named(word).filter(|flag| is_wanted(*flag))?;
        Some((index..words.len()).take(if matches!(flag, Flag::CpuMoe | Flag::NoKvOffload) { 1 } else { 2 }))
    };
    words.iter().enumerate().filter_map(with_value).flatten().collect()
}

/// A flag's value as its two words, if it has one.
fn flag(name: &str, value: Option<impl ToString>) -> Vec<String> {
    value.map_or(Vec::new(), |value| vec![name.to_owned(), value.to_string()])
}

impl Settings {
    /// More than any model has.
    pub const ALL_LAYERS: u32 = 999;

    /// Takes the spellings of llama-server and of llama-bench.
    pub fn parse(words: &[String]) -> Result<Settings> {
        let (mut settings, mut words) = (Settings::default(), words.iter().map(String::as_str).peekable());
        while let Some(word) = words.next() {
            let (name, joined) = word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
            let Some(known) = flag_named(name) else {
                let unknown = names::unknown("setting", name, FLAGS.map(|(_, names)| names[0]));
                bail!(unknown.or("leave it out here, and add it when you start llama-server"));
            };
            let value = match known {
                Flag::CpuMoe => Some("on"),
                Flag::FlashAttention | Flag::NoKvOffload => {
                    joined.or_else(|| words.next_if(|next| *next == "-1" || !next.starts_with('-'))).or(Some("on"))
                }
                _ => joined.or_else(|| words.next()),
            };
            let value = value.with_context(|| format!("{name} needs a value"))?;
            settings.set(known, value).with_context(|| format!("cannot take `{name} {}`", names::shorten(value)))?;
        }
        Ok(settings)
    }

    fn set(&mut self, flag: Flag, value: &str) -> Result<()> {
        match flag {
            Flag::GpuLayers if ["all", "auto", "-1"].contains(&value.to_lowercase().as_str()) => self.gpu_layers = None,
            Flag::GpuLayers => {
                self.gpu_layers = Some(number(value, i32::MAX.unsigned_abs())?.min(Settings::ALL_LAYERS))
            }
            Flag::CpuMoeLayers => {
                self.cpu_moe_layers = number(value, i32::MAX.unsigned_abs())?.min(Settings::ALL_LAYERS)
            }
            Flag::CpuMoe => self.cpu_moe_layers = Settings::ALL_LAYERS,
            Flag::Override => {
                for text in value.split([',', ';']).filter(|text| !text.is_empty()) {
                    ensure!(self.overrides.len() < MAX_OVERRIDES, "it is past the limit of {MAX_OVERRIDES} patterns");
                    self.overrides.push(Override::parse(text)?);
                }
            }
            Flag::FlashAttention => self.flash_attention = switch(value)?,
            Flag::KeyType => self.key_type = Some(cache_type(value)?),
            Flag::ValueType => self.value_type = Some(cache_type(value)?),
            Flag::NoKvOffload => self.keeps_cache_on_cpu = switch(value)? == Some(true),
            Flag::Depth => self.depth = number(value, MAX_TOKENS)?,
            Flag::Context => self.context = Some(number(value, MAX_TOKENS)?),
            Flag::Threads if value == "-1" => self.threads = None,
            Flag::Threads => self.threads = Some(number(value, MAX_THREADS)?).filter(|threads| *threads > 0),
        }
        Ok(())
    }

    /// The long name of each setting that llama-server takes with a value.
    pub fn flags_with_values() -> impl Iterator<Item = &'static str> {
        let with_values =
            FLAGS.iter().filter(|(flag, _)| !matches!(flag, Flag::CpuMoe | Flag::NoKvOffload | Flag::Depth));
        with_values.filter_map(|(_, names)| names.iter().copied().find(|name| name.starts_with("--")))
    }

    /// Those of a longer command line that are such settings.
    pub fn own_words(words: &[String]) -> Vec<String> {
        picked(words, |_| true)
    }

    /// Those that say where the weights go.
    pub fn places(words: &[String]) -> Vec<String> {
        picked(words, Flag::is_place)
    }

    pub fn without_places(words: &[String]) -> Vec<String> {
        picked(words, |flag| !flag.is_place())
    }

    /// Unlike `without_places`, it keeps the words that are no such settings.
    pub fn all_but_places(words: &[String]) -> Vec<String> {
        let places = positions(words, Flag::is_place);
        (0..words.len()).filter(|index| !places.contains(index)).map(|index| words[index].clone()).collect()
    }

    fn quantizes_values(&self) -> bool {
        self.value_type.is_some_and(|ty| !ty.is_float())
    }

    pub fn quantizes_values_without_flash_attention(&self) -> bool {
        self.flash_attention == Some(false) && self.quantizes_values()
    }

    /// The types of the keys and the values.
    pub fn cache(&self) -> Result<[QuantType; 2]> {
        let f16 = "f16".parse()?;
        Ok([self.key_type.unwrap_or(f16), self.value_type.unwrap_or(f16)])
    }

    /// `None` unless the user has bounded it.
    pub fn context(&self) -> Option<u32> {
        self.context.filter(|tokens| *tokens > 0)
    }

    pub fn without_depth(&self) -> Settings {
        Settings { depth: 0, context: None, ..self.clone() }
    }

    /// The types of keys and values to time: the user's, or else the two that most people take.
    pub fn caches(&self) -> Result<Vec<[QuantType; 2]>> {
        // Values can be quantized only with flash attention.
        let is_settled = self.key_type.or(self.value_type).is_some() || self.flash_attention == Some(false);
        Ok([self.cache()?].into_iter().chain((!is_settled).then_some(["q8_0".parse()?; 2])).collect())
    }

    /// Generation at `depth`, or as deep as the user's context allows. With `-d`, every test has a depth already.
    pub fn deep_test(&self, depth: u32, generated: u32) -> Result<Option<Deep>> {
        let depth = depth.min(self.context().map_or(u32::MAX, |tokens| tokens.saturating_sub(generated)));
        Ok(self.caches()?.pop().filter(|_| depth > 0 && self.depth == 0).map(|cache| Deep { depth, cache }))
    }

    pub fn at(&self, Deep { depth, cache: [keys, values] }: Deep) -> Settings {
        Settings { depth, key_type: Some(keys), value_type: Some(values), ..self.clone() }
    }

    /// The user's own come first, and the first that matches counts.
    fn all_overrides(&self) -> Vec<String> {
        let layers = if self.cpu_moe_layers == Settings::ALL_LAYERS {
            r"\d+".into()
        } else {
            (0..self.cpu_moe_layers).join("|")
        };
        let experts = (self.cpu_moe_layers > 0).then(|| format!(r"blk\.({layers}){EXPERTS}={CPU}"));
        self.overrides.iter().map(Override::to_word).chain(experts).collect()
    }

    /// The flags that llama-perplexity and llama-bench spell alike.
    fn shared_flags(&self) -> Vec<String> {
        [
            flag("-ngl", self.gpu_layers.or(Some(Settings::ALL_LAYERS))),
            flag("-ctk", self.key_type),
            flag("-ctv", self.value_type),
            flag("-t", self.threads),
        ]
        .concat()
    }

    /// For llama-perplexity, which has a context of its own.
    pub fn without_context(&self) -> Vec<String> {
        [
            self.shared_flags(),
            flag("-ot", Some(self.overrides.iter().map(Override::to_word).join(",")).filter(|all| !all.is_empty())),
            flag("--n-cpu-moe", Some(self.cpu_moe_layers).filter(|layers| *layers > 0)),
            flag("-fa", self.flash_attention.map(|is_on| if is_on { "on" } else { "off" })),
            Vec::from_iter(self.keeps_cache_on_cpu.then(|| "-nkvo".to_owned())),
        ]
        .concat()
    }

    pub fn for_llama_bench(&self) -> Vec<String> {
        // Quantized values need it, and an older llama-bench does not turn it on by itself.
        let flash_attention = self.flash_attention.or(self.quantizes_values().then_some(true));
        [
            self.shared_flags(),
            flag("-ot", Some(self.all_overrides().join(";")).filter(|all| !all.is_empty())),
            flag("-fa", flash_attention.map(u8::from)),
            flag("-nkvo", self.keeps_cache_on_cpu.then_some(1)),
            flag("-d", Some(self.depth).filter(|depth| *depth > 0)),
        ]
        .concat()
    }

    /// Our driver makes its context as long as the user's, or as llama-bench will for a prompt of `longest_prompt`,
    /// so that it meets any lack of memory first.
    pub fn for_driver(&self, longest_prompt: u32, tree: &Tree) -> Result<Vec<String>> {
        let type_id = |ty: Option<QuantType>| ty.map(|ty| tree.type_info(ty).map(|info| info.id)).transpose();
        let numbers = [
            ("gpu_layers", self.gpu_layers),
            ("flash_attention", self.flash_attention.map(u32::from)),
            ("key_type", type_id(self.key_type)?),
            ("value_type", type_id(self.value_type)?),
            ("cache_on_gpu", self.keeps_cache_on_cpu.then_some(0)),
            ("threads", self.threads),
            ("context", self.context.max((self.depth > 0).then_some(self.depth + longest_prompt))),
        ];
        let numbers = numbers.into_iter().filter_map(|(name, number)| Some(format!("{name}={}", number?)));
        Ok(numbers.chain(self.all_overrides().into_iter().map(|one| format!("override={one}"))).collect())
    }
}
