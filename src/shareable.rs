//! Takes credentials and the user's name out of the text of the files that people commit and attach.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::{Captures, Regex};

use crate::patterns::regex;

/// What stands for the user's name in a path outside the home folder.
const USER: &str = "$USER";

/// What may come before an absolute path, also in a compiler's flag, in a URL, or after a line end in JSON.
const BEFORE_PATH: &str = r"(?<before>^|[^\w.~$/-]|\\[nt]|-[IL]|file://)";
/// What may come after a folder's name.
const AFTER_NAME: &str = r"(?<after>[^\w.-]|$)";

static URL_LOGIN: LazyLock<Regex> = LazyLock::new(|| regex(r#"(?<scheme>\w://)(?<login>[^/\s"]*@)"#));
static URL_QUERY: LazyLock<Regex> = LazyLock::new(|| regex(r#"(?i)(https?://[^\s"?#]*)\?[^\s"'\\@]*"#));
/// The `user@host:path` that git takes for ssh.
static SSH_LOGIN: LazyLock<Regex> =
    LazyLock::new(|| regex(r#"(?<before>^|[="'\s])(?<login>[\w.-]+@)(?<host>[\w.-]+:\S)"#));
static ANY_HOME: LazyLock<Regex> = LazyLock::new(|| regex(&format!(r"{BEFORE_PATH}(/var)?/(home|Users)/[\w.-]+")));

/// The home folder, as `HOME` names it and with its links resolved.
static OWN_HOME: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let home = home()?;
    let spellings = [home.canonicalize().ok(), Some(home)].into_iter().flatten();
    let spellings: Vec<String> = spellings.map(|path| regex::escape(&path.to_string_lossy())).collect();
    Some(regex(&format!("{BEFORE_PATH}(?:{}){AFTER_NAME}", spellings.join("|"))))
});

/// A folder with the user's name in an absolute path, as in `/scratch/name/models`.
static OWN_NAME: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let name = regex::escape(&user()?);
    Some(regex(&format!(r#"{BEFORE_PATH}(?<above>(?:/[^/\s":]+)*?)/{name}{AFTER_NAME}"#)))
});

/// A service's home may be `/`, which tells nothing of anyone.
fn home() -> Option<PathBuf> {
    let home: PathBuf = etcetera::home_dir().ok()?.components().collect();
    (home.is_absolute() && home.parent().is_some()).then_some(home)
}

fn user() -> Option<String> {
    std::env::var("USER").ok().filter(|name| !name.is_empty() && !name.contains('$'))
}

/// `git@` is everyone's login at a host, and ssh needs it.
fn harmless_login(found: &Captures) -> &'static str {
    if &found["login"] == "git@" { "git@" } else { "" }
}

/// `text` with no token, password or query in any URL.
pub fn without_credentials(text: &str) -> String {
    let text = URL_LOGIN.replace_all(text, |found: &Captures| format!("{}{}", &found["scheme"], harmless_login(found)));
    URL_QUERY.replace_all(&text, "$1").into_owned()
}

/// `text` without credentials, and with `~` and `$USER` in its paths, which [`restored`] takes back.
pub fn restorable(text: &str) -> String {
    let mut text = without_credentials(text);
    let masks = [(&*OWN_HOME, "${before}~${after}"), (&*OWN_NAME, "${before}${above}/$$USER${after}")];
    for (pattern, mask) in masks {
        // Twice, since one match may use up the character that the next one starts with, as in a list of paths.
        for pattern in [pattern, pattern].into_iter().flatten() {
            text = pattern.replace_all(&text, mask).into_owned();
        }
    }
    text
}

/// A path or a URL that was made [`restorable`], as this user has it.
pub fn restored(text: &str) -> String {
    let (scheme, path) = text.strip_prefix("file://").map_or(("", text), |path| ("file://", path));
    let path = crate::files::expand_home(Path::new(path)).map_or(path.to_owned(), |path| path.display().to_string());
    format!("{scheme}{}", user().map_or(path.clone(), |name| path.replace(USER, &name)))
}

/// A git URL without the login that ssh would use.
pub fn without_ssh_login(text: &str) -> String {
    let host_alone = |found: &Captures| format!("{}{}{}", &found["before"], harmless_login(found), &found["host"]);
    SSH_LOGIN.replace_all(text, host_alone).into_owned()
}

/// For text that is only shown: other users' names go too, as after `sudo`.
pub fn text(text: &str) -> String {
    ANY_HOME.replace_all(&without_ssh_login(&restorable(text)), "${before}/home/SOMEONE").into_owned()
}

/// A program's complaint, in which a file's name says enough.
pub fn without_folders(complaint: &str) -> String {
    regex(r#"[^\s"]*/"#).replace_all(&text(complaint), "").into_owned()
}

pub fn words(words: impl IntoIterator<Item = String>) -> Vec<String> {
    words.into_iter().map(|word| text(&word)).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_complaint_keeps_the_names_of_its_files_and_its_quotes() {
        let of_nvcc = r#"/tmp/a/fattn.cuh(7): error: oops; 1 error detected in the compilation of "/tmp/a/unit.cu"."#;
        let expected = r#"fattn.cuh(7): error: oops; 1 error detected in the compilation of "unit.cu"."#;
        assert_eq!(without_folders(of_nvcc), expected);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 200,
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn no_credential_is_left_and_json_stays_json(
            scheme in "https?|HTTPS",
            secret in "S3CRET[A-Za-z0-9%_:@!'~.-]{0,12}",
            around in r#"[ -~\n]{0,8}"#,
        ) {
            let query = secret.replace(['@', '\''], "");
            for url in [format!("{scheme}://{secret}@host/a.git@main"), format!("{scheme}://host/a.git?key={query}")] {
                let line = restorable(&serde_json::to_string(&[&around, &url, &around]).unwrap());
                let [_, url, _]: [String; 3] = serde_json::from_str(&line).unwrap();
                let is_clean = url.starts_with(&format!("{scheme}://host/a.git")) && !url.contains("S3CRET");
                prop_assert!(is_clean, "{}", url);
            }
        }

        #[test]
        fn a_path_comes_back_as_it_was(in_home: bool, rest in "(/[a-z .-]{0,6}[a-z]){1,4}") {
            let path = format!("{}{rest}", home().filter(|_| in_home).unwrap_or_default().display());
            prop_assert_eq!(restored(&restorable(&path)), path);
        }
    }
}
