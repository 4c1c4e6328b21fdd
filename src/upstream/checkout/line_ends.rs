//! LF and CRLF: git checks the same sources out with either.

#[derive(Clone, Copy, PartialEq, Eq, strum::VariantArray)]
pub enum LineEnds {
    Lf,
    CrLf,
}

impl LineEnds {
    /// Those that most lines of `text` have.
    pub fn of(text: &str) -> LineEnds {
        if 2 * text.matches("\r\n").count() > text.matches('\n').count() { LineEnds::CrLf } else { LineEnds::Lf }
    }

    /// `text` with these line ends throughout.
    pub fn convert(self, text: &str) -> String {
        let with_lf = text.replace("\r\n", "\n");
        match self {
            LineEnds::Lf => with_lf,
            LineEnds::CrLf => with_lf.replace('\n', "\r\n"),
        }
    }

    pub fn are_all_that_differs(one: &str, other: &str) -> bool {
        one == other || LineEnds::Lf.convert(one) == LineEnds::Lf.convert(other)
    }
}
