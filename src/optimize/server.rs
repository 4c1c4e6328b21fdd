//! A llama-server that we have started, on the loopback address with a port and a key of our own.

use std::fs::File;
use std::io::{Read, Seek};
use std::net::{Ipv4Addr, TcpListener};
use std::process::Child;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use itertools::Itertools;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::cpu_part::VERBOSITY;
use super::line::ServerLine;
use super::served::Served;
use super::settings::OurSettings;
use crate::digest::digest;
use crate::patterns::regex;
use crate::verify::{Programs, SERVER};

/// A large model on a slow disk, or a long prompt on the CPU, takes minutes.
const TIMEOUT: Duration = Duration::from_secs(3600);
const BETWEEN_LOOKS: Duration = Duration::from_millis(100);
/// Far above any model's own logits.
const OVERWHELMING_BIAS: u32 = 1000;

/// The server has ended, or has refused a request. Any other failure is one of the machine.
#[derive(Debug)]
pub struct Failed(pub String);

impl std::fmt::Display for Failed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

/// What the server has made of its command line.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, Deserialize)]
pub struct Layout {
    pub slots: u32,
    /// The context of one slot.
    pub context: u32,
    pub vocabulary: u32,
}

#[derive(Deserialize)]
struct Tokenized {
    tokens: Vec<Token>,
}

#[derive(Deserialize)]
struct Token {
    id: u32,
    /// Its text, or its bytes where those are no UTF-8.
    piece: Value,
}

pub struct Request<'a> {
    pub slot: u32,
    pub prompt: &'a [u32],
    pub generated: u32,
    /// The slot keeps what it has of the prompt, and computes only the rest.
    pub goes_on: bool,
    /// The only tokens that it may generate.
    pub answer_from: &'a [u32],
}

#[derive(Deserialize)]
pub struct Completion {
    pub tokens: Vec<u32>,
    pub timings: Timings,
}

#[derive(Deserialize)]
pub struct Timings {
    pub prompt_per_second: f32,
    #[serde(default)]
    pub predicted_per_second: Option<f32>,
}

pub struct Server {
    child: Child,
    log: File,
    client: Client,
}

#[derive(Clone)]
pub struct Client {
    agent: ureq::Agent,
    address: String,
    key: String,
}

impl Server {
    /// Returns once the model is loaded.
    pub fn start(build: &Programs, served: &Served, settings: &OurSettings) -> Result<Server> {
        let listener =
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot take a port on the loopback address")?;
        let (port, log) = (listener.local_addr()?.port(), tempfile::tempfile()?);
        drop(listener);
        let mut random = [0; 16];
        File::open("/dev/urandom")?.read_exact(&mut random)?;
        let key = digest([random]);

        let own = ["--host", "127.0.0.1", "--port", &port.to_string(), "--offline"].map(String::from);
        let words = [served.line.words_for_timing(), settings.words(&served.line), own.into()].concat();
        let mut command = build.command(SERVER, words)?;
        command.envs(&served.line.environment).envs(settings.variables());
        for name in ServerLine::variables_of_the_service() {
            command.env_remove(name);
        }
        command
            .envs([("LLAMA_API_KEY", key.as_str()), VERBOSITY])
            .current_dir(served.folder.as_ref().unwrap_or(&build.folder));
        let child = command.stdout(log.try_clone()?).stderr(log.try_clone()?).spawn();
        let config =
            ureq::Agent::config_builder().proxy(None).http_status_as_error(false).timeout_global(Some(TIMEOUT));
        let client = Client { agent: config.build().into(), address: format!("http://127.0.0.1:{port}"), key };
        let mut server =
            Server { child: child.with_context(|| format!("cannot run the {} {SERVER}", build.side))?, log, client };

        let start = Instant::now();
        while server.client.ask::<Value>("/health", None).is_err() {
            if server.child.try_wait()?.is_some() || start.elapsed() > TIMEOUT {
                return Err(server.failure(anyhow!("it does not start")));
            }
            std::thread::sleep(BETWEEN_LOOKS);
        }
        Ok(server)
    }

    /// If `work` fails, the error has what the server has logged.
    pub fn with_client<T>(&mut self, work: impl FnOnce(&Client) -> Result<T>) -> Result<T> {
        work(&self.client).map_err(|error| self.failure(error))
    }

    /// Ends the server, and returns all that it has logged.
    pub fn end_with_log(&mut self) -> String {
        _ = self.child.kill();
        let mut bytes = Vec::new();
        _ = self.log.rewind().and_then(|()| self.log.read_to_end(&mut bytes));
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn failure(&mut self, error: anyhow::Error) -> anyhow::Error {
        let (log, information) = (self.end_with_log(), regex(r"^\S+ I "));
        let complaint = regex(r"(?i)\berror\b|failed|invalid|GGML_ASSERT|^\S+ E ");
        let is_complaint = |line: &&str| complaint.is_match(line) && !information.is_match(line);
        let complaints = log.lines().filter(is_complaint).take(3).collect_vec();
        let lines = crate::arguments::or(complaints, log.lines().tail(3).collect());
        anyhow!(Failed(format!("{error:#}: {}", lines.iter().map(|line| line.trim()).join("; "))))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

impl Client {
    fn ask<T: DeserializeOwned>(&self, path: &str, body: Option<Value>) -> Result<T> {
        let (url, key) = (format!("{}{path}", self.address), format!("Bearer {}", self.key));
        let mut response = match body {
            Some(body) => self.agent.post(url).header("Authorization", key).send_json(body)?,
            None => self.agent.get(url).header("Authorization", key).call()?,
        };
        let answer: Value = response.body_mut().read_json()?;
        anyhow::ensure!(response.status().is_success(), "it answers {path} with {}", answer["error"]["message"]);
        Ok(serde_json::from_value(answer)?)
    }

    pub fn layout(&self) -> Result<Layout> {
        let (properties, models): (Value, Value) = (self.ask("/props", None)?, self.ask("/v1/models", None)?);
        let number =
            |value: &Value| serde_json::from_value(value.clone()).context("it does not tell its slots and context");
        Ok(Layout {
            slots: number(&properties["total_slots"])?,
            context: number(&properties["default_generation_settings"]["n_ctx"])?,
            vocabulary: number(&models["data"][0]["meta"]["n_vocab"])?,
        })
    }

    /// The tokens of `text`, each once, but for those that hold only a part of a character.
    pub fn whole_tokens(&self, text: &str) -> Result<Vec<u32>> {
        let answer: Tokenized = self.ask("/tokenize", Some(json!({"content": text, "with_pieces": true})))?;
        Ok(answer.tokens.iter().filter(|token| token.piece.is_string()).map(|token| token.id).unique().collect())
    }

    pub fn complete(&self, Request { slot, prompt, generated, goes_on, answer_from }: Request) -> Result<Completion> {
        let request = json!({
            "logit_bias": answer_from.iter().map(|token| (token, OVERWHELMING_BIAS)).collect_vec(),
            "id_slot": slot, "prompt": prompt, "n_predict": generated, "cache_prompt": goes_on,
            "temperature": 0, "ignore_eos": true, "return_tokens": true,
        });
        self.ask("/completion", Some(request))
    }
}
