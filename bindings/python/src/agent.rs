//! One-sided transfers.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use wireup_agent::{Access, Blob, Block, Builder, Direction, Error, Place, Secret};

use crate::bell::{Bell, Item};
use crate::error::{raise, usage};
use crate::fork::Process;
use crate::memory::Array;
use crate::waiting::{self, in_slices, resuming};

#[pyclass(frozen, module = "wireup_group._native")]
pub struct Agent(wireup_agent::Agent);

/// Memory that has been registered with an agent. Dropping it deregisters it.
#[pyclass(frozen, module = "wireup_group")]
pub struct Region {
    inner: Mutex<Option<Arc<wireup_agent::Region>>>,
    process: Process,
    /// How many bytes it has.
    #[pyo3(get)]
    size: usize,
}

/// A region of another agent's, as its blob describes it.
#[pyclass(frozen, module = "wireup_group")]
pub struct RemoteRegion(wireup_agent::RemoteRegion);

#[pyclass(frozen, module = "wireup_group._native")]
pub struct Remote(wireup_agent::Remote);

#[pyclass(frozen, module = "wireup_group._native")]
pub struct Prepared(wireup_agent::Prepared);

#[pyclass(frozen, module = "wireup_group._native")]
pub struct Transfer(wireup_agent::Transfer);

const ACCESS: [(&str, Access); 4] =
    [("local", Access::Local), ("read", Access::Read), ("write", Access::Write), ("read-write", Access::ReadWrite)];

/// Makes a call without the GIL.
fn call<R: Send>(py: Python<'_>, call: impl FnOnce() -> Result<R, Error> + Send) -> PyResult<R> {
    py.detach(call).map_err(|error| raise(py, &error))
}

fn set(builder: Builder, name: &str, value: &Bound<'_, PyAny>) -> PyResult<Builder> {
    let text = || value.extract::<String>();
    let time = || waiting::timeout(value.extract()?).map(|time| time.unwrap_or(Duration::MAX));
    let malformed = |error| raise(value.py(), &error);
    Ok(match name {
        "name" => builder.name(text()?),
        "job" => builder.job(text()?),
        "secret" => builder.secret(text().map(Secret::new).or_else(|_| value.extract::<&[u8]>().map(Secret::new))?),
        "encryption" => builder.encryption(value.extract()?),
        "transport" => builder.transport(text()?.parse().map_err(malformed)?),
        "interfaces" => builder.interfaces(text()?.parse().map_err(malformed)?),
        "listen_ports" => builder.listen_ports(text()?.parse().map_err(malformed)?),
        "advertise" => builder.advertise(&text()?),
        "shared_memory" => builder.shared_memory(value.extract()?),
        "timeout" => builder.timeout(time()?),
        "peer_timeout" => builder.peer_timeout(time()?),
        _ => return Err(PyTypeError::new_err("there is no such setting")),
    })
}

#[pymethods]
impl Agent {
    #[new]
    fn new(settings: &Bound<'_, PyDict>, warnings: &Bell) -> PyResult<Agent> {
        let (py, warnings) = (settings.py(), warnings.clone());
        let mut builder =
            call(py, Builder::from_env)?.on_warning(move |text| warnings.push(Item::Warning(text.into())));
        for (name, value) in settings.iter().filter(|(_, value)| !value.is_none()) {
            let name: String = name.extract()?;
            builder =
                set(builder, &name, &value).inspect_err(|error| _ = error.add_note(py, format!("in `{name}`")))?;
        }
        call(py, || builder.build()).map(Agent)
    }

    fn name(&self) -> &str {
        self.0.name()
    }

    fn register(&self, array: &Bound<'_, PyAny>, access: &str) -> PyResult<Region> {
        let unknown = || PyValueError::new_err(format!("{access:?} is not local, read, write or read-write"));
        let access = ACCESS.iter().find(|it| it.0 == access).ok_or_else(unknown)?.1;
        let memory = Array::writable(array)?.into_buffer_or_copy()?;
        let region = call(array.py(), || self.0.register(memory, access))?;
        Ok(Region { size: region.size(), inner: Mutex::new(Some(Arc::new(region))), process: Process::this() })
    }

    fn export(&self, py: Python<'_>, regions: Vec<Bound<'_, Region>>) -> PyResult<Vec<u8>> {
        let regions = regions.iter().map(|region| region.get().open(py)).collect::<PyResult<Vec<_>>>()?;
        self.0
            .export(regions.iter().map(|region| &**region))
            .map(|blob| blob.to_bytes())
            .map_err(|error| raise(py, &error))
    }

    fn add_remote(&self, py: Python<'_>, blob: &[u8]) -> PyResult<Remote> {
        call(py, || self.0.add_remote(&Blob::from_bytes(blob)?)).map(Remote)
    }

    fn notification(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<(String, Vec<u8>)>> {
        let attempt = |slice| call(py, || self.0.wait_notification(slice)).map(|got| got.ok_or(()));
        Ok(in_slices(py, waiting::timeout(timeout)?, attempt)?.ok().map(|got| (got.from, got.bytes)))
    }

    /// Waits for its transfers in slices, so that Ctrl-C is heard.
    fn close(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let attempt = |slice| call(py, || self.0.wait_idle(slice)).map(|is_idle| is_idle.then_some(()).ok_or(()));
        _ = in_slices(py, waiting::timeout(timeout)?, attempt)?;
        call(py, || self.0.close(Duration::ZERO))
    }
}

impl Region {
    /// It is held only while the GIL is.
    fn open(&self, py: Python<'_>) -> PyResult<Arc<wireup_agent::Region>> {
        self.process.check(py)?;
        self.inner.lock().clone().ok_or_else(|| raise(py, &usage("the region has been deregistered")))
    }
}

#[pymethods]
impl Region {
    /// Revokes its key, and fails the transfers that use it. Nothing lands in the array afterwards.
    fn deregister(&self, py: Python<'_>) {
        let region = self.inner.lock().take();
        py.detach(|| drop(region));
    }

    fn __repr__(&self) -> String {
        format!("<Region of {} bytes>", self.size)
    }
}

#[pymethods]
impl RemoteRegion {
    /// How many bytes it has.
    #[getter]
    fn size(&self) -> usize {
        self.0.size()
    }

    /// "read", "write" or "read-write".
    #[getter]
    fn access(&self) -> &'static str {
        ACCESS.iter().find(|it| it.1 == self.0.access()).map_or("", |it| it.0)
    }

    fn __repr__(&self) -> String {
        format!("<RemoteRegion of {} bytes, {}>", self.size(), self.access())
    }
}

/// The agent's name, and the regions.
#[pyfunction]
pub fn read_blob(py: Python<'_>, blob: &[u8]) -> PyResult<(String, Vec<RemoteRegion>)> {
    let blob = Blob::from_bytes(blob).map_err(|error| raise(py, &error))?;
    Ok((blob.name().into(), blob.regions().iter().copied().map(RemoteRegion).collect()))
}

#[pymethods]
impl Remote {
    fn prepare(&self, writes: bool, blocks: &Bound<'_, PyAny>) -> PyResult<Prepared> {
        let py = blocks.py();
        let block = |block: PyResult<Bound<'_, PyAny>>| {
            let (local, local_offset, remote, remote_offset, len): (
                Bound<'_, Region>,
                _,
                Bound<'_, RemoteRegion>,
                _,
                _,
            ) = block?.extract()?;
            let local: Place = local.get().open(py)?.at(local_offset);
            Ok(Block::new(local, remote.get().0.at(remote_offset), len))
        };
        let blocks = blocks.try_iter()?.take(wireup_agent::MAX_BLOCKS + 1).map(block).collect::<PyResult<Vec<_>>>()?;
        call(py, || self.0.prepare(if writes { Direction::Write } else { Direction::Read }, blocks)).map(Prepared)
    }

    fn remove(&self, py: Python<'_>) {
        py.detach(|| self.0.remove());
    }
}

#[pymethods]
impl Prepared {
    fn post(&self, py: Python<'_>, notification: Option<&[u8]>) -> PyResult<Transfer> {
        call(py, || notification.map_or_else(|| self.0.post(), |bytes| self.0.post_and_notify(bytes))).map(Transfer)
    }
}

#[pymethods]
impl Transfer {
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        resuming(py, waiting::timeout(timeout)?, |slice| Ok(py.detach(|| self.0.wait_timeout(slice))))
    }

    fn test(&self, py: Python<'_>) -> PyResult<bool> {
        call(py, || self.0.test())
    }
}
