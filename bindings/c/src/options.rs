//! Settings by name, so that a later release can have more.

use std::ffi::{CStr, c_char, c_int};
use std::str::FromStr;
use std::time::Duration;

use wireup_core::{Error, ErrorKind, FailurePolicy, Phase, Rank, Secret};

use crate::pointers::{boxed, give, handle, take, text, usage};
use crate::status::guard;

/// Settings that take the place of the launcher's and of the WIREUP_ variables.
#[derive(Default)]
pub struct wireup_options_t(Vec<(String, Vec<u8>)>);

struct Setting<'a>(&'a str, &'a [u8]);

impl Setting<'_> {
    fn text(&self) -> String {
        String::from_utf8_lossy(self.1).trim().to_owned()
    }

    fn invalid(&self, why: &str) -> Error {
        Error::new(ErrorKind::Settings, Phase::Setup, format!("the option {}: \"{}\" {why}", self.0, self.text()))
    }

    fn number<T: FromStr>(&self) -> Result<T, Error> {
        self.text().parse().map_err(|_| self.invalid("is no number, or is out of range"))
    }

    fn seconds(&self) -> Result<Duration, Error> {
        Duration::try_from_secs_f64(self.number()?).map_err(|_| self.invalid("is no number of seconds"))
    }

    fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T, Error> {
        let chosen = choices.iter().find(|choice| choice.0.eq_ignore_ascii_case(&self.text())).map(|choice| choice.1);
        chosen
            .ok_or_else(|| self.invalid(&format!("is not one of {:?}", Vec::from_iter(choices.iter().map(|it| it.0)))))
    }

    fn switch(&self) -> Result<bool, Error> {
        self.choice(&[("on", true), ("off", false), ("1", true), ("0", false), ("true", true), ("false", false)])
    }
}

/// The two builders have these setters, but no trait in common.
macro_rules! set {
    ($builder:ident, $it:ident, $whose:literal, $($name:literal => $set:expr,)*) => {
        Ok(match $it.0 {
            $($name => $set,)*
            "job" => $builder.job($it.text()),
            "secret" => $builder.secret(Secret::new($it.1)),
            "encryption" => $builder.encryption($it.switch()?),
            "transport" => $builder.transport($it.text().parse()?),
            "shared_memory" => $builder.shared_memory($it.switch()?),
            "interfaces" => $builder.interfaces($it.text().parse()?),
            "rdma_devices" => $builder.rdma_devices($it.text()),
            "listen_ports" => $builder.listen_ports($it.text().parse()?),
            "advertise" => $builder.advertise(&$it.text()),
            "timeout" => $builder.timeout($it.seconds()?),
            "peer_timeout" => $builder.peer_timeout($it.seconds()?),
            "manual" => $builder.manual($it.switch()?),
            other => return Err(usage(format!("{} has no option \"{other}\"", $whose))),
        })
    };
}

fn set_group(builder: wireup_group::Builder, it: Setting<'_>) -> Result<wireup_group::Builder, Error> {
    let policies = [
        ("fail-group", FailurePolicy::FailGroup),
        ("isolate", FailurePolicy::Isolate),
        ("recover", FailurePolicy::Recover),
    ];
    set!(builder, it, "a group",
        "rank" => builder.rank(Rank(it.number()?)),
        "size" => builder.size(it.number()?),
        "root" => builder.root(it.text()),
        "attempt" => builder.attempt(it.text()),
        "join" => builder.join_at(&it.text()),
        "policy" => builder.policy(it.choice(&policies)?),
        "quorum" => builder.quorum(it.number()?),
        "budget_bytes" => builder.budget_bytes(it.number()?),
        "max_message_bytes" => builder.max_message_bytes(it.number()?),
    )
}

fn set_agent(builder: wireup_agent::Builder, it: Setting<'_>) -> Result<wireup_agent::Builder, Error> {
    set!(builder, it, "an agent or an endpoint", "name" => builder.name(it.text()),)
}

unsafe fn settings<'a>(options: *const wireup_options_t) -> impl Iterator<Item = Setting<'a>> {
    // SAFETY: the header's terms.
    unsafe { options.as_ref() }.into_iter().flat_map(|options| &options.0).map(|(name, value)| Setting(name, value))
}

pub(crate) unsafe fn group_builder(options: *const wireup_options_t) -> Result<wireup_group::Builder, Error> {
    // SAFETY: the header's terms.
    unsafe { settings(options) }.try_fold(wireup_group::Builder::from_env()?, set_group)
}

pub(crate) unsafe fn agent_builder(
    options: *const wireup_options_t,
    manual: bool,
) -> Result<wireup_agent::Builder, Error> {
    // SAFETY: the header's terms.
    unsafe { settings(options) }.try_fold(wireup_agent::Builder::from_env()?.manual(manual), set_agent)
}

/// Makes options with none set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_options_new(options: *mut *mut wireup_options_t) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe { give(options, || Ok(boxed(wireup_options_t::default()))) })
}

/// Sets one, such as "timeout" to "60". docs/c.md lists them. A name or a value that means nothing is an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_options_set(
    options: *mut wireup_options_t,
    name: *const c_char,
    value: *const c_char,
) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let (_, name, _) = (handle(options)?, text(name)?, text(value)?);
        let value = CStr::from_ptr(value).to_bytes();
        if set_agent(wireup_agent::Builder::new(), Setting(&name, value)).is_err() {
            drop(set_group(wireup_group::Builder::new(), Setting(&name, value))?);
        }
        (*options).0.push((name.into(), value.into()));
        Ok(())
    })
}

/// Frees them. What was opened with them goes on. Null is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_options_free(options: *mut wireup_options_t) {
    // SAFETY: the header's terms.
    drop(unsafe { take(options) });
}
