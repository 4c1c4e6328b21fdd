//! Help, completions, man pages, and the terminal.

use std::process::{Command, Stdio};
use std::sync::LazyLock;

use crate::support::*;

#[test]
fn every_command_has_an_example_a_man_page_completions_and_a_line_in_the_manual() {
    let (folder, bash) = (scratch(), tool("completions bash").ok().out);
    tool_in(&folder, "man --out pages").ok();
    assert!(["sweep", "man"].iter().all(|name| COMMANDS.iter().any(|listed| listed == name)), "{COMMANDS:?}");
    for name in COMMANDS.iter() {
        has(&tool(&format!("{name} --help")).ok().out, &["Example", &format!("  mmq-tune {name}")]);
        has(&read(folder.path().join(format!("pages/mmq-tune-{name}.1"))), &[".SH SYNOPSIS"]);
        has(&read(repository("docs/commands.md")), &[&format!("`{name}")]);
        has(&bash, &[name]);
    }
    run(Command::new("bash").args(["-n", "-c", &bash])).ok();
    has(&tool("man").ok().out, &[".TH mmq-tune 1"]);
}

/// The lines of `text` that run mmq-tune, without the program's name.
fn command_lines(text: &str) -> Vec<String> {
    let code = text.lines().filter_map(|line| line.trim_start().strip_prefix("mmq-tune "));
    let is_command = |line: &&str| COMMANDS.iter().any(|name| line.split(' ').next() == Some(name));
    code.filter(is_command).map(str::to_owned).collect()
}

static COMMANDS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let help = tool("--help").ok().out;
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let names = listed.filter_map(|line| line[2..].split(' ').next());
    names.filter(|name| !["", "help"].contains(name)).map(str::to_owned).collect()
});

#[test]
fn the_commands_in_the_manual_and_the_help_have_only_flags_and_values_that_exist() {
    let pages = std::fs::read_dir(repository("docs")).unwrap().map(|page| page.unwrap().path());
    let pages: String = pages.chain([repository("README.md")]).map(read).collect();
    let blocks = pages.split("```sh").skip(1).filter_map(|rest| rest.split("```").next()).map(str::to_owned);
    let helps = COMMANDS.iter().map(|name| tool(&format!("{name} --help")).ok().out);
    let lines: Vec<String> = blocks.chain(helps).flat_map(|text| command_lines(&text)).collect();
    assert!(lines.len() > 40, "{lines:?}");
    for line in lines {
        // The arguments before `--help` are parsed, and nothing runs.
        let own_words = [" -- ", " #", " >"].iter().fold(line.as_str(), |line, end| line.split(end).next().unwrap());
        tool(&format!("{own_words} --help")).ok();
    }
    tool("emit run --levers none --help").fails(2, &["unknown lever"]);
}

#[test]
fn the_example_of_emit_runs_in_an_empty_folder() {
    let folder = scratch();
    command_lines(&tool("emit --help").ok().out).iter().for_each(|line| _ = tool_in(&folder, line).ok());
    assert!(folder.path().join("dispatch-only/dispatch.patch").exists());
}

#[test]
fn each_folder_imports_only_what_the_architecture_page_says() {
    let page = read(repository("docs/architecture.md"));
    let rows = page.lines().filter_map(|line| line.strip_prefix("| `src/")?.split_once("/` |"));
    let rows: Vec<(&str, &str)> = rows.map(|(folder, rest)| (folder, rest.split('|').nth(1).unwrap())).collect();
    let children = std::fs::read_dir(repository("src")).unwrap();
    assert_eq!(rows.len(), children.filter(|child| child.as_ref().unwrap().path().is_dir()).count());

    for (index, (folder, named)) in rows.iter().enumerate() {
        let files = walkdir::WalkDir::new(repository("src").join(folder)).into_iter().map(Result::unwrap);
        let code: String = files.filter(|file| file.file_type().is_file()).map(|file| read(file.path())).collect();
        for (other_index, (other, _)) in rows.iter().enumerate() {
            let is_allowed =
                other == folder || named.contains(other) || (named.contains("above") && other_index < index);
            let import = regex::Regex::new(&format!(r"crate::(\{{[^}}]*\b)?{other}\b")).unwrap();
            assert!(is_allowed || !import.is_match(&code), "{folder} imports {other}");
        }
    }
}

#[test]
fn no_color_is_respected_and_a_closed_pipe_is_no_error() {
    let help = |no_color: &str| run(command("--help").env("CLICOLOR_FORCE", "1").env("NO_COLOR", no_color)).ok().out;
    assert!(help("").contains('\x1b') && !help("1").contains('\x1b'));
    for line in ["plan --json --types q4_K", "completions zsh", "man", "cache"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let status = command(line).stdout(writer.try_clone().unwrap()).stderr(writer).stdin(Stdio::null()).status();
        assert!(status.unwrap().success(), "{line}");
    }
}

#[test]
fn a_spec_of_version_1_opens() {
    let plan = run(command("plan --json --spec").arg(repository("tests/fixtures/spec-v1.toml"))).json();
    let points = plan["points"].as_array().unwrap();
    assert!(plan["arch"] == "gfx1100" && points.iter().all(|point| point["type"] == "q6_K"));
    assert!(points.iter().any(|point| point["n"] == 96) && !plan["guard_points"].as_array().unwrap().is_empty());
}
