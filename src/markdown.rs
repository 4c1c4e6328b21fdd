//! Markdown in which users' text stays text.

use itertools::Itertools;

/// `text` with everything that Markdown, HTML or a table would act on escaped.
pub fn escape(text: &str) -> String {
    let chars = text.chars().collect_vec();
    let inside_word = |at: usize| {
        at > 0 && chars[at - 1].is_alphanumeric() && chars.get(at + 1).is_some_and(|next| next.is_alphanumeric())
    };
    let escaped = |(at, c): (usize, &char)| match c {
        '<' => "&lt;".into(),
        '>' => "&gt;".into(),
        '&' => "&amp;".into(),
        '_' | '@' if inside_word(at) => c.to_string(),
        '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '#' | '$' | '@' | '!' => format!("\\{c}"),
        _ if c.is_control() => " ".into(),
        _ => c.to_string(),
    };
    chars.iter().enumerate().map(escaped).collect()
}

pub fn row<S: AsRef<str>>(cells: impl IntoIterator<Item = S>) -> String {
    format!("| {} |\n", cells.into_iter().map(|cell| cell.as_ref().to_owned()).join(" | "))
}

/// A table's head. The first `text_columns` are aligned left, the rest right.
pub fn head<S: AsRef<str>>(titles: &[S], text_columns: usize) -> String {
    row(titles) + &row((0..titles.len()).map(|column| if column < text_columns { "---" } else { "--:" }))
}

/// As many of `lines` as fit in `budget` bytes after `head`; then how many more there are, and `rest`.
pub fn within(budget: usize, head: String, lines: impl IntoIterator<Item = String>, rest: &str) -> String {
    let (mut text, mut omitted) = (head, 0);
    for line in lines {
        if omitted == 0 && text.len() + line.len() + rest.len() + 32 <= budget {
            text += &line;
        } else {
            omitted += 1;
        }
    }
    if omitted > 0 { format!("{text}\n{omitted} more {rest}.\n") } else { text }
}

pub fn details(summary: &str, body: &str) -> String {
    format!("<details><summary>{summary}</summary>\n\n{body}\n</details>\n")
}

/// A shell command in a fence that nothing in it can close.
pub fn command<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    let line = words.into_iter().map(|word| shlex::try_quote(word).unwrap_or_default()).join(" ");
    let longest = line.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    format!("{fence}sh\n{line}\n{fence}\n")
}
