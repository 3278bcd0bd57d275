//! A copy of the environment, from which values come out clean.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use wireup_core::Error;

use crate::errors::{invalid, quoted};

/// How far up the process tree [`Environment::ancestors`] looks.
const MAX_ANCESTORS: usize = 32;

/// Variables by name. Blanks and one pair of quotes around a value are dropped, and an empty value is unset.
#[derive(Clone, Default)]
pub(crate) struct Environment {
    variables: BTreeMap<String, Vec<u8>>,
    /// `None` for this process, whose ancestors are looked up only if they are needed.
    ancestors: Option<Vec<Environment>>,
}

impl Environment {
    pub(crate) fn of_this_process() -> Environment {
        Environment { ancestors: None, ..Environment::new(std::env::vars_os()) }
    }

    /// The environment of a process with no known ancestors.
    pub(crate) fn new(variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>) -> Environment {
        let variables = variables.into_iter().filter_map(|(name, value)| {
            let value = clean(&value.into().into_vec()).to_vec();
            Some((name.into().into_string().ok()?, value)).filter(|(_, value)| !value.is_empty())
        });
        Environment { variables: variables.collect(), ancestors: Some(Vec::new()) }
    }

    #[cfg(test)]
    pub(crate) fn with_ancestors(self, ancestors: Vec<Environment>) -> Environment {
        Environment { ancestors: Some(ancestors), ..self }
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.variables.keys().map(String::as_str)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.variables.contains_key(name)
    }

    pub(crate) fn bytes(&self, name: &str) -> Option<&[u8]> {
        self.variables.get(name).map(Vec::as_slice)
    }

    pub(crate) fn path(&self, name: &str) -> Option<&Path> {
        self.bytes(name).map(|bytes| Path::new(OsStr::from_bytes(bytes)))
    }

    /// The value, if it is text. For variables that are only hints.
    pub(crate) fn text(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.bytes(name)?).ok()
    }

    /// The value, parsed. The parser's message starts with the quoted value, and gains the variable's name.
    pub(crate) fn parse<T>(
        &self,
        name: &str,
        parser: impl FnOnce(&str) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let Some(bytes) = self.bytes(name) else { return Ok(None) };
        let text = str::from_utf8(bytes).map_err(|_| invalid(format!("{} is not UTF-8", self.show(name))))?;
        parser(text).map(Some).map_err(|error| invalid(format!("{name}={error}")))
    }

    /// Like [`parse`](Self::parse), for a variable that has to come with the variable `beside`.
    pub(crate) fn require<T>(
        &self,
        name: &str,
        beside: &str,
        parser: impl FnOnce(&str) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.parse(name, parser)?.ok_or_else(|| invalid(format!("{} is set, but {name} is not", self.show(beside))))
    }

    /// `NAME="value"`, for a message.
    pub(crate) fn show(&self, name: &str) -> String {
        format!("{name}={}", quoted(&String::from_utf8_lossy(self.bytes(name).unwrap_or_default())))
    }

    /// What the parent, its parent and so on were started with, cut down to the variables `names`.
    ///
    /// The list ends at the first process that is not this user's to read.
    pub(crate) fn ancestors(&self, names: &[&str]) -> Vec<Environment> {
        if let Some(given) = &self.ancestors {
            return given.clone();
        }
        std::iter::successors(parent_of("self"), |pid| parent_of(&pid.to_string()))
            .take(MAX_ANCESTORS)
            .map_while(|pid| std::fs::read(format!("/proc/{pid}/environ")).ok())
            .map(|block| {
                Environment::new(block.split(|&byte| byte == 0).filter_map(|entry| {
                    let (name, value) = str::from_utf8(entry).ok()?.split_once('=')?;
                    names.contains(&name).then_some((name, value))
                }))
            })
            .collect()
    }
}

/// In the numbering of `/proc`, which need not be that of this process's pid namespace.
fn parent_of(pid: &str) -> Option<u32> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The command's name, in brackets, may hold anything. The state and the parent follow it.
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(after_name).ok()?.split_whitespace().nth(1)?.parse().ok()
}

/// One variable of this process, read as the settings are.
pub fn variable(name: &str) -> Option<Vec<u8>> {
    Some(clean(std::env::var_os(name)?.as_bytes()).to_vec()).filter(|value| !value.is_empty())
}

/// Env files, unlike shells, leave quotes and carriage returns in the value.
fn clean(value: &[u8]) -> &[u8] {
    let value = str::from_utf8(value).map_or(value.trim_ascii(), |text| text.trim().as_bytes());
    match value {
        [b'"', inner @ .., b'"'] | [b'\'', inner @ .., b'\''] => inner.trim_ascii(),
        _ => value,
    }
}
