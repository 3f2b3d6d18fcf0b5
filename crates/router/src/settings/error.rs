use std::fmt;

/// What is wrong with a settings file, and on which line. The line is not quoted, since it may
/// hold a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SettingsError {
    line: usize,
    message: String,
}

impl SettingsError {
    pub(super) fn at(text: &str, offset: usize, message: impl fmt::Display) -> Self {
        let line = 1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
        Self { line, message: message.to_string() }
    }

    pub(super) fn of_toml(text: &str, error: &toml::de::Error) -> Self {
        let (span, message) = (error.span().unwrap_or_default(), error.message());
        let written = text.get(span.clone()).unwrap_or_default().trim_matches(['"', '\'']);
        let (fault, expected) = message.split_once("expected").unwrap_or((message, ""));
        // serde quotes the choices between backticks.
        let choices = expected.split('`').skip(1).step_by(2).filter(|choice| choice.len() > 1);
        let likeness = |choice: &&str| {
            (strsim::jaro_winkler(&written.to_ascii_lowercase(), choice) * 100.0) as u32
        };
        let advice = match choices.max_by_key(likeness).filter(|choice| likeness(choice) >= 75) {
            Some(choice) => format!("did you mean `{choice}`?"),
            None if fault.starts_with("invalid type: map") && expected.contains("sequence") => {
                "expected a list; write a table's name in double brackets, as in [[channel]]"
                    .to_owned()
            }
            None if expected.is_empty() => String::new(),
            None => format!("expected{expected}"),
        };
        let fault =
            if fault.starts_with("invalid type: string") { "this cannot be text, " } else { fault };
        Self::at(text, span.start, format_args!("{fault}{advice}"))
    }
}

impl fmt::Display for SettingsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}: {}", self.line, self.message)
    }
}

impl std::error::Error for SettingsError {}
