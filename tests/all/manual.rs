//! Help, completions, man pages, and the terminal.

use std::process::{Command, Stdio};

use crate::support::*;

#[test]
fn every_command_has_an_example_a_man_page_completions_and_a_line_in_the_manual() {
    let (folder, help, bash) = (scratch(), tool("--help").ok().out, tool("completions bash").ok().out);
    tool_in(&folder, "man --out pages").ok();
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let names: Vec<&str> =
        listed.filter_map(|line| line[2..].split(' ').next()).filter(|name| !["", "help"].contains(name)).collect();
    assert!(names.contains(&"sweep") && names.contains(&"man"), "{names:?}");
    for name in names {
        has(&tool(&format!("{name} --help")).ok().out, &["Example", &format!("  mmq-tune {name}")]);
        has(&read(folder.path().join(format!("pages/mmq-tune-{name}.1"))), &[".SH SYNOPSIS"]);
        has(&read(repository("docs/commands.md")), &[&format!("`{name}")]);
        has(&bash, &[name]);
    }
    run(Command::new("bash").args(["-n", "-c", &bash])).ok();
    has(&tool("man").ok().out, &[".TH mmq-tune 1"]);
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
