use std::fmt;

/// The error of reading a word that is none of its choices, such as a [`Priority`](crate::Priority).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParseChoiceError(Vec<&'static str>);

/// The choice that `text` names, in any letter case.
#[doc(hidden)]
pub fn parse_choice<T: Copy>(
    text: &str,
    choices: &[(&'static str, T)],
) -> Result<T, ParseChoiceError> {
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    chosen
        .map(|(_, choice)| *choice)
        .ok_or_else(|| ParseChoiceError(choices.iter().map(|(name, _)| *name).collect()))
}

impl fmt::Display for ParseChoiceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "expected one of `{}`", self.0.join("`, `"))
    }
}

impl std::error::Error for ParseChoiceError {}
