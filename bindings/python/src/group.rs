//! A group that Python's threads share, and any of them may close.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use wireup_group::{Error, ErrorKind, Event, Phase, Rank, Tag};

use crate::collective::Call;
use crate::error::{exception, raise};
use crate::fork::Process;
use crate::memory::Array;
use crate::outcome::Outcome;
use crate::request::{Mode, Request};
use crate::waiting::{self, in_slices, resuming};
use crate::{pending, task};

type Answer = PyResult<Py<PyAny>>;

#[pyclass(frozen, module = "wireup_group._native")]
pub struct Group {
    /// Read for one post, or one slice of a wait.
    inner: RwLock<Option<wireup_group::Group>>,
    process: Process,
    #[pyo3(get)]
    rank: u32,
    #[pyo3(get)]
    size: u32,
    #[pyo3(get)]
    generation: u64,
}

impl Group {
    fn new(group: wireup_group::Group) -> Group {
        let (rank, size, generation) = (group.rank().0, group.size(), group.generation());
        Group { rank, size, generation, inner: RwLock::new(Some(group)), process: Process::this() }
    }

    pub fn outcome(group: wireup_group::Group) -> Outcome {
        Outcome::Object(Box::new(|py| Group::new(group).into_py_any(py)))
    }

    fn open(&self, py: Python<'_>) -> PyResult<MappedRwLockReadGuard<'_, wireup_group::Group>> {
        self.process.check(py)?;
        // Only a close ever wants to write.
        let group = self.inner.try_read().and_then(|inner| RwLockReadGuard::try_map(inner, Option::as_ref).ok());
        group.ok_or_else(|| raise(py, &Error::new(ErrorKind::Closed, Phase::Transfer, "the group has been closed")))
    }

    /// Makes a blocking call that can be resumed.
    fn resume<R: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<f64>,
        call: impl Fn(wireup_group::Timed<'_>) -> Result<R, Error> + Sync,
    ) -> PyResult<R> {
        resuming(py, waiting::timeout(timeout)?, |slice| {
            self.open(py).map(|group| py.detach(|| call(group.within(slice))))
        })
    }
}

#[pymethods]
#[expect(clippy::too_many_arguments, reason = "a call by position is the cheapest that Python has")]
impl Group {
    fn send(
        &self,
        data: &Bound<'_, PyAny>,
        to: u32,
        tag: u64,
        header: &[u8],
        post: bool,
        timeout: Option<f64>,
    ) -> Answer {
        let (py, mode, payload) = (data.py(), Mode::new(post, timeout)?, Array::of(data)?.into_payload());
        let request = self.open(py)?.post_send_with_header(Rank(to), Tag(tag), header, payload);
        mode.finish(py, pending::send(request))
    }

    fn recv(&self, py: Python<'_>, source: Option<u32>, tag: u64, post: bool, timeout: Option<f64>) -> Answer {
        let mode = Mode::new(post, timeout)?;
        let request = self.open(py)?.post_recv(source.map(Rank), Tag(tag), None);
        mode.finish(py, pending::receive(request))
    }

    fn recv_into(
        &self,
        out: &Bound<'_, PyAny>,
        source: Option<u32>,
        tag: u64,
        post: bool,
        timeout: Option<f64>,
    ) -> Answer {
        let (py, mode) = (out.py(), Mode::new(post, timeout)?);
        let (buffer, returned) = Array::writable(out)?.into_watched_buffer();
        let request = self.open(py)?.post_recv(source.map(Rank), Tag(tag), buffer);
        mode.finish(py, pending::fill(request, returned))
    }

    fn probe(&self, py: Python<'_>, source: Option<u32>, tag: Option<u64>, post: bool, timeout: Option<f64>) -> Answer {
        let mode = Mode::new(post, timeout)?;
        let request = self.open(py)?.post_probe(source.map(Rank), tag.map(Tag));
        mode.finish(py, pending::plain(request, Outcome::Found))
    }

    fn collective(
        &self,
        name: &str,
        data: &Bound<'_, PyAny>,
        out: Option<&Bound<'_, PyAny>>,
        reduction: Option<&str>,
        root: u32,
        counts: Option<Vec<usize>>,
        receive_counts: Option<Vec<usize>>,
        post: bool,
        timeout: Option<f64>,
    ) -> Answer {
        let (py, mode) = (data.py(), Mode::new(post, timeout)?);
        let request = Call { name, reduction, root, counts, receive_counts }.post(&*self.open(py)?, data, out)?;
        mode.finish(py, pending::collective(request))
    }

    fn post_barrier(&self, py: Python<'_>) -> PyResult<Request> {
        Ok(Request::new(pending::plain(self.open(py)?.post_barrier(), |()| Outcome::Nothing)))
    }

    /// A barrier in which the ranks find out at once who is late, at the price of more messages.
    fn roll_call(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let is_interrupted = AtomicBool::new(false);
        let result = self.resume(py, timeout, |group| {
            let result = group.barrier();
            is_interrupted.store(result.as_ref().is_err_and(|it| it.kind() == ErrorKind::TimedOut), Ordering::Relaxed);
            result
        });
        if is_interrupted.into_inner() {
            // This takes it up and leaves it to go on, so that the next barrier is a new one.
            drop(self.post_barrier(py));
        }
        result
    }

    fn broadcast_bytes(&self, data: &Bound<'_, PyAny>, root: u32, post: bool, timeout: Option<f64>) -> Answer {
        let (py, mode, array) = (data.py(), Mode::new(post, timeout)?, Array::of(data)?);
        let request = self.open(py).map(|group| array.with_bytes(|bytes| group.post_broadcast(Rank(root), bytes)))?;
        mode.finish(py, pending::plain(request, Outcome::Bytes))
    }

    fn allgather_bytes(&self, data: &Bound<'_, PyAny>, post: bool, timeout: Option<f64>) -> Answer {
        let (py, mode, array) = (data.py(), Mode::new(post, timeout)?, Array::of(data)?);
        let request = self.open(py).map(|group| array.with_bytes(|bytes| group.post_allgather(bytes)))?;
        mode.finish(py, pending::plain(request, Outcome::Shares))
    }

    /// To all ranks, unless one is given.
    fn connect(&self, py: Python<'_>, to: Option<u32>, post: bool, timeout: Option<f64>) -> Answer {
        let mode = Mode::new(post, timeout)?;
        let request =
            self.open(py).map(|it| to.map_or_else(|| it.post_connect_all(), |to| it.post_connect(Rank(to))))?;
        mode.finish(py, pending::plain(request, |()| Outcome::Nothing))
    }

    fn split(&self, py: Python<'_>, colour: Option<u32>, key: i64, timeout: Option<f64>) -> PyResult<Option<Group>> {
        Ok(self.resume(py, timeout, |group| group.split(colour, key))?.map(Group::new))
    }

    fn subgroup(&self, py: Python<'_>, ranks: Vec<u32>) -> PyResult<Group> {
        let ranks: Vec<Rank> = ranks.into_iter().map(Rank).collect();
        self.open(py)?.subgroup(&ranks).map(Group::new).map_err(|error| raise(py, &error))
    }

    fn agree(&self, py: Python<'_>, ok: bool, timeout: Option<f64>) -> PyResult<bool> {
        self.resume(py, timeout, |group| group.agree(ok))
    }

    fn shrink(&self, py: Python<'_>, without: Vec<u32>, timeout: Option<f64>) -> PyResult<Group> {
        let without: Vec<Rank> = without.into_iter().map(Rank).collect();
        self.resume(py, timeout, |group| group.shrink_without(&without)).map(Group::new)
    }

    fn grow(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Group> {
        self.resume(py, timeout, |group| group.grow()).map(Group::new)
    }

    fn waiting(&self, py: Python<'_>) -> PyResult<u32> {
        Ok(self.open(py)?.waiting())
    }

    fn previous_rank(&self, py: Python<'_>, rank: u32) -> PyResult<Option<u32>> {
        Ok(self.open(py)?.previous_rank(Rank(rank)).map(|rank| rank.0))
    }

    fn rank_of_previous(&self, py: Python<'_>, previous: u32) -> PyResult<Option<u32>> {
        Ok(self.open(py)?.rank_of_previous(Rank(previous)).map(|rank| rank.0))
    }

    /// This rank's place on its host, the number of ranks there, the launcher and the transport.
    fn facts(&self, py: Python<'_>) -> PyResult<(u32, u32, Option<&'static str>, &'static str)> {
        self.open(py).map(|group| (group.local_rank(), group.local_size(), group.launcher(), group.transport_name()))
    }

    /// Its host, its process id, and its rank in the job.
    fn member(&self, py: Python<'_>, rank: u32) -> PyResult<Option<(String, u32, u32)>> {
        let group = self.open(py)?;
        Ok(group.member(Rank(rank)).zip(group.job_rank(Rank(rank))).map(|(it, outer)| (it.host, it.pid, outer.0)))
    }

    /// Of the group, unless a rank is given.
    fn failure<'py>(&self, py: Python<'py>, rank: Option<u32>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let error = self.open(py).map(|it| rank.map_or_else(|| it.failure(), |rank| it.peer_error(Rank(rank))))?;
        error.map(|error| exception(py, &error)).transpose()
    }

    /// The fields of the next event.
    fn wait_event<'py>(&self, py: Python<'py>, timeout: Option<f64>) -> PyResult<Option<Bound<'py, PyDict>>> {
        let next = |slice| self.open(py).map(|group| py.detach(|| group.wait_event(slice)).ok_or(()));
        let Ok(event) = in_slices(py, waiting::timeout(timeout)?, next)? else { return Ok(None) };
        let (kind, rank, rail, reason, error) = match event {
            Event::PeerLeft { rank, .. } => ("peer-left", Some(rank), None, None, None),
            Event::PeerFailed { error, .. } => ("peer-failed", None, None, None, Some(error)),
            Event::GroupFailed { error, .. } => ("group-failed", None, None, None, Some(error)),
            Event::RailUp { rank, rail, .. } => ("rail-up", Some(rank), Some(rail), None, None),
            Event::RailDown { rank, rail, reason, .. } => ("rail-down", Some(rank), Some(rail), Some(reason), None),
            Event::Waiting { .. } => ("waiting", None, None, None, None),
            other => ("other", None, None, Some(format!("{other:?}")), None),
        };
        let fields = PyDict::new(py);
        fields.set_item("kind", kind)?;
        fields.set_item("rank", rank.map(|rank| rank.0))?;
        fields.set_item("rail", rail.map(|rail| rail.index()))?;
        fields.set_item("reason", reason)?;
        fields.set_item("error", error.map(|error| exception(py, &error)).transpose()?)?;
        Ok(Some(fields))
    }

    /// Like `close`, it does nothing in a forked child or once the group is closed.
    fn abort(&self, py: Python<'_>, reason: &str) {
        self.open(py).iter().for_each(|group| group.abort(reason));
    }

    fn is_closed(&self) -> bool {
        !self.process.is_this() || self.inner.try_read().is_none_or(|inner| inner.is_none())
    }

    fn post_close(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Request> {
        let timeout = timeout.map(|_| waiting::timeout(timeout)).transpose()?;
        let group = self.process.is_this().then(|| py.detach(|| self.inner.write().take())).flatten();
        let Some(group) = group else {
            return Ok(Request::new(task::of(Phase::Close, async { Ok(Outcome::Nothing) })));
        };
        let close = move || match timeout {
            Some(timeout) => group.close_within(timeout.unwrap_or(Duration::MAX)),
            None => group.close(),
        };
        Ok(Request::new(task::spawn(Phase::Close, || close().map(|()| Outcome::Nothing))))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // The last group of a job waits for its peers.
        if let Some(group) = self.inner.get_mut().take() {
            Python::try_attach(|py| py.detach(|| drop(group)));
        }
    }
}
