#![no_main]

use mmq_tune::compare::render::{self, SideNames};
use mmq_tune::compare::{compare, parse};

libfuzzer_sys::fuzz_target!(|text: &str| {
    // A form feed parts the two files. Without one, the text is compared with itself.
    let (base, new) = text.split_once('\x0c').unwrap_or((text, text));
    if let (Ok(base), Ok(new)) = (parse(base.into()), parse(new.into()))
        && let Ok(comparison) = compare(&base, &new, 5)
    {
        render::markdown(&comparison, &SideNames { base: "base".into(), new: "new".into() });
        render::csv(&comparison).unwrap();
        render::Json(&comparison).to_string();
    }
});
