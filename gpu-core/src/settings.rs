//! Settings from the environment.

use crate::Result;
use crate::error::error;

/// The environment variable `name` without stray spaces, or `None` if it is unset or blank.
pub fn setting(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

/// Which of `choices` the environment variable `name` holds, in any letter case.
///
/// # Errors
///
/// `InvalidArgument`, with the choices, if it holds something else.
pub fn choice<T: Copy>(name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
    let Some(value) = setting(name) else {
        return Ok(None);
    };
    match choices
        .iter()
        .find(|(text, _)| text.eq_ignore_ascii_case(&value))
    {
        Some(&(_, chosen)) => Ok(Some(chosen)),
        None => {
            let texts: Vec<_> = choices.iter().map(|(text, _)| *text).collect();
            Err(error!(
                InvalidArgument,
                "{name} is {value:?}; set it to one of: {}",
                texts.join(", ")
            ))
        }
    }
}
