//! A knob's rules, its probe and its instances as C++.

use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use regex::{Captures, Regex};

use crate::domain::{Call, CallRule, Kind, ModelKnob, Place, Position, Snippets, Span};
use crate::patterns::regex;
use crate::upstream::edit::{Edited, indented};
use crate::upstream::{Anchor, Arch, arch};

/// `@name@`, or with one step of arithmetic `@name*2@`.
static FIELD: LazyLock<Regex> = LazyLock::new(|| regex(r"@(\w+)(?:([*/+-])([0-9]{1,6}))?@"));

/// A longer test goes on in the next line.
const LINE_WIDTH: usize = 120;

fn names_in(template: &str) -> impl Iterator<Item = String> {
    FIELD.captures_iter(template).map(|found| found[1].to_owned())
}

/// A field's further lines get the indent of its first. A line that only has an empty field goes.
fn fill(template: &str, fields: &Snippets) -> String {
    let fill_line = |line: &str| {
        let indent: String = line.chars().take_while(|c| *c == ' ').collect();
        let field = |found: &Captures| {
            let text = fields.get(&found[1]).map_or(found[0].to_owned(), |text| computed(text, found));
            text.split_once('\n').map_or(text.clone(), |(first, rest)| {
                format!("{first}\n{}", indented(rest, &indent).trim_end_matches('\n'))
            })
        };
        let filled = FIELD.replace_all(line, field).into_owned();
        (line.trim().is_empty() || !filled.trim().is_empty()).then_some(filled)
    };
    template.split('\n').filter_map(fill_line).join("\n")
}

/// No count of threads, blocks or rows is below 1.
fn computed(text: &str, field: &Captures) -> String {
    let operand = field.get(3).and_then(|operand| operand.as_str().parse::<i64>().ok());
    let Some((number, operand)) = text.parse::<i64>().ok().zip(operand) else { return text.to_owned() };
    let result = match &field[2] {
        "*" => number.saturating_mul(operand),
        "/" => number / operand.max(1),
        "+" => number.saturating_add(operand),
        _ => number.saturating_sub(operand),
    };
    result.max(1).to_string()
}

fn gpu_fields(arch: Arch) -> Snippets {
    let fields = [
        ("HOST", arch.host_test()),
        ("COMPILED", arch.compiled_test()),
        ("DEVICE", arch.device_test()),
        ("BUILD", arch.build_macro().to_owned()),
        ("GENERATION", arch.generation().replace('-', "_")),
    ];
    fields.into_iter().map(|(name, text)| (name.to_owned(), text)).collect()
}

fn with(mut fields: Snippets, name: &str, text: String) -> Snippets {
    fields.insert(name.to_owned(), text);
    fields
}

fn kind_fields(knob: &ModelKnob, kind: &Kind) -> Snippets {
    knob.kinds.iter().map(|feature| feature.name.clone()).zip(kind.iter().cloned()).collect()
}

/// Fails if a template has a field that nothing fills, or lacks one that it needs.
pub fn check_templates(knob: &ModelKnob) -> Result<()> {
    let check = |key: &str, template: &str, own: &[&String]| -> Result<()> {
        let known = gpu_fields(arch::ALL[0]).into_keys().chain(own.iter().copied().cloned()).collect_vec();
        match names_in(template).find(|name| !known.contains(name)) {
            Some(name) => bail!("`{key}` has @{name}@, and knows only @{}@", known.join("@, @")),
            None => Ok(()),
        }
    };
    let [rules, test, probe] = ["RULES", "TEST", "PROBE"].map(String::from);
    let kinds = knob.kinds.iter().map(|feature| &feature.name).collect_vec();
    // A rule with a test may be for several kinds.
    let of_one_kind = if knob.writes_tests() { &[][..] } else { &kinds };
    let snippets = knob.values.iter().flat_map(Snippets::keys).unique().collect_vec();
    for Place { frame, rule, .. } in &knob.places {
        check("frame", frame, &[&rules])?;
        if frame.contains("@RULES@") {
            check("rule", rule, &[&[&test], of_one_kind, &snippets].concat())?;
        }
    }
    knob.values.iter().flat_map(Snippets::values).try_for_each(|text| check("try", text, of_one_kind))?;
    let features = kinds.iter().copied().chain(knob.sizes.iter().map(|size| &size.feature.name)).collect_vec();
    knob.instance.iter().try_for_each(|text| check("instance", text, &features))?;
    knob.probe.iter().try_for_each(|text| check("probe", text, &[&probe]))?;
    ensure!(knob.places[0].frame.contains("@RULES@"), "its first `frame` must have @RULES@");
    ensure!(knob.probe.iter().all(|text| text.contains("@PROBE@")), "`probe` must have @PROBE@");
    Ok(())
}

fn anchor<'a>(knob: &'a ModelKnob, place: &'a Place) -> Anchor<'a> {
    match &place.function {
        Some(function) => Anchor::in_function(&knob.file, function, &place.pattern),
        None => Anchor::in_file(&knob.file, &place.pattern),
    }
}

pub fn check_anchors(knob: &ModelKnob, source: &Edited) -> Result<()> {
    knob.places.iter().try_for_each(|place| source.find(anchor(knob, place)).map(drop))
}

/// The tests that must all hold for `rule`.
pub fn conditions(knob: &ModelKnob, rule: &CallRule) -> Vec<String> {
    let is = |kind: &Kind, index: usize| format!("{} == {}", knob.kinds[index].expression, kind[index]);
    let (common, varying): (Vec<usize>, Vec<usize>) =
        (0..knob.kinds.len()).partition(|index| rule.kinds.iter().map(|kind| &kind[*index]).all_equal());
    let mut tests =
        rule.kinds.iter().take(1).flat_map(|kind| common.iter().map(|index| is(kind, *index))).collect_vec();
    if !varying.is_empty() {
        let of_kind = |kind: &Kind| {
            let all = varying.iter().map(|index| is(kind, *index)).join(" && ");
            if varying.len() > 1 { format!("({all})") } else { all }
        };
        let in_order = rule.kinds.iter().sorted_by_key(|kind| kind.iter().map(|text| (text.len(), text)).collect_vec());
        tests.push(format!("({})", in_order.map(of_kind).join(" || ")));
    }
    for (size, Span { least, most }) in knob.sizes.iter().map(|size| &size.feature.expression).zip(&rule.spans) {
        if let Some(only) = least.filter(|_| least == most) {
            tests.push(format!("{size} == {only}"));
        } else {
            tests.extend(least.map(|least| format!("{size} >= {least}")));
            tests.extend(most.map(|most| format!("{size} <= {most}")));
        }
    }
    tests
}

fn test(knob: &ModelKnob, rule: &CallRule) -> String {
    let join = |line: String, next: String| {
        if line.len() + next.len() <= LINE_WIDTH { Ok(format!("{line} && {next}")) } else { Err((line, next)) }
    };
    let a_line_for_each_kind =
        |test: String| if test.len() > LINE_WIDTH { test.replace(" || ", " ||\n            ") } else { test };
    let lines = conditions(knob, rule).into_iter().map(a_line_for_each_kind).coalesce(join).join(" &&\n        ");
    if lines.is_empty() { "true".into() } else { lines }
}

/// `None` if the rule's value lacks a snippet that this place is for.
fn rule_at(knob: &ModelKnob, place: &Place, rule: &CallRule, arch: Arch) -> Option<String> {
    let mut fields = with(gpu_fields(arch), "TEST", test(knob, rule));
    fields.extend(kind_fields(knob, rule.kinds.first()?));
    let snippets = knob.values.get(rule.value)?.iter().map(|(name, text)| (name.clone(), fill(text, &fields)));
    fields.extend(snippets.collect_vec());
    names_in(&place.rule).all(|name| fields.contains_key(&name)).then(|| fill(&place.rule, &fields))
}

fn put(knob: &ModelKnob, place: &Place, rules: String, arch: Arch, source: &mut Edited) -> Result<()> {
    let (anchor, text) = (anchor(knob, place), fill(&place.frame, &with(gpu_fields(arch), "RULES", rules)));
    match place.position {
        Position::Instead => source.replace(anchor, &text),
        Position::Above => source.insert_before(anchor, &text),
        Position::Below => source.insert_after(anchor, &text),
    }
}

pub fn write(knob: &ModelKnob, rules: &[CallRule], arch: Arch, source: &mut Edited) -> Result<()> {
    for place in knob.places.iter().filter(|_| !rules.is_empty()) {
        let written = rules.iter().filter_map(|rule| rule_at(knob, place, rule, arch)).collect_vec();
        if !written.is_empty() || !place.frame.contains("@RULES@") {
            put(knob, place, written.join("\n"), arch, source)?;
        }
    }
    Ok(())
}

/// Has the knob tell its calls: by an edit of `source`, or by the file that is returned.
pub fn probe(knob: &ModelKnob, arch: Arch, source: &mut Edited) -> Result<Option<String>> {
    let features = knob.kinds.iter().chain(knob.sizes.iter().map(|size| &size.feature));
    let texts = features.map(|feature| format!("mt_text({})", feature.expression)).join(", ");
    let statement = format!("mt_probe(\"{}\", {{{texts}}});", knob.name);
    let Some(template) = &knob.probe else { return put(knob, &knob.places[0], statement, arch, source).map(|()| None) };
    guard_headers_of(template, source)?;
    Ok(Some(fill(template, &with(gpu_fields(arch), "PROBE", statement))))
}

/// What is to be compiled in front of the knob's file. It is empty for most.
pub fn prelude(knob: &ModelKnob, source: &mut Edited) -> Result<String> {
    let text = knob.prelude.as_ref().map_or(String::new(), |text| format!("{text}\n"));
    guard_headers_of(&text, source).map(|()| text)
}

/// A knob's own C++ includes them, and then a file that includes them too.
fn guard_headers_of(text: &str, source: &mut Edited) -> Result<()> {
    let include = regex(r#"#\s*include\s*"([\w.-]+\.cuh)""#);
    include.captures_iter(text).try_for_each(|found| source.prepend(&found[1], "#pragma once"))
}

/// The line that compiles what `call` runs, if the knob has such lines.
pub fn instance(knob: &ModelKnob, call: &Call, arch: Arch) -> Option<String> {
    let sizes = knob.sizes.iter().map(|size| size.feature.name.clone()).zip(call.sizes.iter().map(u64::to_string));
    let fields = gpu_fields(arch).into_iter().chain(kind_fields(knob, &call.kind)).chain(sizes).collect();
    knob.instance.as_ref().map(|template| fill(template, &fields))
}
