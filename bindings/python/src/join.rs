//! From Python's keywords to a group.

use std::net::SocketAddr;
use std::time::Duration;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use wireup_group::{Builder, FailurePolicy, Notice, Phase, Rank, Secret};

use crate::bell::{Bell, Item};
use crate::error::raise;
use crate::group::Group;
use crate::request::Request;
use crate::{task, waiting};

/// Starts to join. `listening` gets this rank's addresses once it has them.
#[pyfunction]
pub fn join(settings: &Bound<'_, PyDict>, warnings: &Bell, listening: Option<&Bell>) -> PyResult<Request> {
    let py = settings.py();
    // A launcher may have to be asked for the size.
    let mut builder = py.detach(Builder::from_env).map_err(|error| raise(py, &error))?;
    for (name, value) in settings.iter().filter(|(_, value)| !value.is_none()) {
        let name: String = name.extract()?;
        builder = set(builder, &name, &value).inspect_err(|error| _ = error.add_note(py, format!("in `{name}`")))?;
    }
    let (warnings, listening) = (warnings.clone(), listening.cloned());
    let builder = builder.on_notice(move |notice| match (notice, &listening) {
        (Notice::Warning(text), _) => warnings.push(Item::Warning(text.clone())),
        (Notice::Listening { addresses, .. }, Some(bell)) => bell.push(Item::Addresses(addresses.clone())),
        _ => {}
    });
    let joining = builder.join_async();
    Ok(Request::new(task::of(Phase::Join, async { joining.await.map(Group::outcome) })))
}

fn set(builder: Builder, name: &str, value: &Bound<'_, PyAny>) -> PyResult<Builder> {
    let text = || value.extract::<String>();
    let time = || waiting::timeout(value.extract()?).map(|time| time.unwrap_or(Duration::MAX));
    let malformed = |error| raise(value.py(), &error);
    Ok(match name {
        "rank" => builder.rank(Rank(value.extract()?)),
        "size" => builder.size(value.extract()?),
        "root" => builder.root(text()?),
        "root_addresses" => {
            let addresses = value.extract::<Vec<String>>()?.into_iter().map(|address| address.parse());
            builder.root_addresses(addresses.collect::<Result<Vec<SocketAddr>, _>>()?)
        }
        "job" => builder.job(text()?),
        "attempt" => builder.attempt(text()?),
        "secret" => builder.secret(text().map(Secret::new).or_else(|_| value.extract::<&[u8]>().map(Secret::new))?),
        "transport" => builder.transport(text()?.parse().map_err(malformed)?),
        "interfaces" => builder.interfaces(text()?.parse().map_err(malformed)?),
        "listen_ports" => builder.listen_ports(text()?.parse().map_err(malformed)?),
        "advertise" => builder.advertise(text()?),
        "shared_memory" => builder.shared_memory(value.extract()?),
        "timeout" => builder.timeout(time()?),
        // For PyTorch, which always gives one: `WIREUP_TIMEOUT` goes first if it is the shorter.
        "timeout_at_most" => {
            let is_set = std::env::var_os("WIREUP_TIMEOUT").is_some_and(|value| !value.is_empty());
            let timeout = if is_set { builder.plan().timeout.min(time()?) } else { time()? };
            builder.timeout(timeout)
        }
        "encryption" => builder.encryption(value.extract()?),
        "peer_timeout" => builder.peer_timeout(time()?),
        "quorum" => builder.quorum(value.extract()?),
        "join_at" => builder.join_at(&text()?),
        "budget_bytes" => builder.budget_bytes(value.extract()?),
        "max_message_bytes" => builder.max_message_bytes(value.extract()?),
        "policy" => builder.policy(match &*text()?.trim().to_lowercase() {
            "fail-group" => FailurePolicy::FailGroup,
            "isolate" => FailurePolicy::Isolate,
            "recover" => FailurePolicy::Recover,
            other => return Err(PyValueError::new_err(format!("{other:?} is not fail-group, isolate or recover"))),
        }),
        _ => return Err(PyTypeError::new_err("there is no such setting")),
    })
}
