//! An edit to a file as a section of a patch for `git apply`.

/// What git writes.
pub const MOST_CONTEXT: usize = 3;

/// `before` is `None` for a new file, and `after` for a removed one. Each hunk has `context` unchanged lines on either
/// side.
pub fn git_diff(path: &str, before: Option<&str>, after: Option<&str>, context: usize) -> String {
    let (mode, old, new) = match (before, after) {
        (None, _) => ("new file mode 100644\n", "/dev/null".into(), format!("b/{path}")),
        (_, None) => ("deleted file mode 100644\n", format!("a/{path}"), "/dev/null".into()),
        _ => ("", format!("a/{path}"), format!("b/{path}")),
    };
    let mut options = diffy::DiffOptions::new();
    options.set_context_len(context).set_original_filename(old).set_modified_filename(new);
    let patch = options.create_patch(before.unwrap_or_default(), after.unwrap_or_default());
    let hunks = diffy::PatchFormatter::new().suppress_blank_empty(false).fmt_patch(&patch).to_string();
    format!("diff --git a/{path} b/{path}\n{mode}{hunks}")
}

/// Whether the changes from `before` to each of `versions`, made one after the other as patches, give `together`.
pub fn apply_in_turn(before: &str, versions: &[&str], context: usize, together: &str) -> bool {
    let mut text = before.to_owned();
    for after in versions {
        let patch = diffy::DiffOptions::new().set_context_len(context).create_patch(before, after);
        match diffy::apply(&text, &patch) {
            Ok(patched) => text = patched,
            Err(_) => return false,
        }
    }
    text == together
}
