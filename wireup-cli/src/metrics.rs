//! `watch --metrics`: one rank's counters, for Prometheus.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use prometheus::core::Collector;
use prometheus::{GaugeVec, IntCounterVec, Opts, Registry, TextEncoder};
use wireup_group::internal::printable;
use wireup_group::{DeviceStats, Error, ErrorKind, Group, Phase};

/// Requests are served this many at a time, each for so long and up to so many bytes. Others wait to be accepted.
const WORKERS: usize = 4;
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_REQUEST_BYTES: u64 = 16 << 10;

pub struct Metrics {
    address: SocketAddr,
    page: Arc<Mutex<String>>,
    is_serving: bool,
    is_first_update: bool,
}

fn refusal(address: &str, why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Settings, Phase::Setup, format!("--metrics {}: {why}", printable(address)))
}

impl Metrics {
    /// Makes sure that `address` is one of this host's.
    pub fn new(address: &str) -> Result<Metrics, Error> {
        let found =
            address.trim().to_socket_addrs().map_err(|why| refusal(address, format!("{why}; write host:port")))?;
        let first = found.min().filter(|it| it.port() != 0).ok_or_else(|| refusal(address, "it needs a port"))?;
        TcpListener::bind((first.ip(), 0)).map_err(|why| refusal(address, why))?;
        Ok(Metrics { address: first, page: Arc::default(), is_serving: false, is_first_update: true })
    }

    /// Ranks of one host may all be given one address. The first has it, and another takes over if that one goes.
    pub fn update(&mut self, group: &Group) -> Result<(), Error> {
        *self.page.lock().unwrap_or_else(PoisonError::into_inner) = render(group).unwrap_or_default();
        let is_start = std::mem::take(&mut self.is_first_update) && group.generation() == 0;
        if self.is_serving || is_start && group.local_rank() > 0 {
            return Ok(());
        }
        match self.serve() {
            Err(why) if is_start => return Err(refusal(&self.address.to_string(), why)),
            result => self.is_serving = result.is_ok(),
        }
        Ok(())
    }

    fn serve(&self) -> io::Result<()> {
        let listener = Arc::new(TcpListener::bind(self.address)?);
        for _ in 0..WORKERS {
            let (listener, page) = (listener.clone(), self.page.clone());
            std::thread::Builder::new().name("wireup-metrics".into()).spawn(move || {
                for stream in listener.incoming() {
                    match stream {
                        Ok(stream) => _ = answer(&stream, &page),
                        // It is out of descriptors, and would spin.
                        Err(_) => std::thread::sleep(PATIENCE / 20),
                    }
                }
            })?;
        }
        Ok(())
    }
}

/// Reads against one deadline, however the bytes trickle.
struct Hurried<'a>(&'a TcpStream, Instant);

impl Read for Hurried<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.set_read_timeout(Some(self.1.saturating_duration_since(Instant::now())))?;
        self.0.read(bytes)
    }
}

fn answer(mut stream: &TcpStream, page: &Mutex<String>) -> io::Result<()> {
    let lines = BufReader::new(Hurried(stream, Instant::now() + PATIENCE).take(MAX_REQUEST_BYTES)).lines();
    let head: Vec<_> = lines.take_while(|line| !matches!(line.as_deref(), Ok(""))).collect::<io::Result<_>>()?;
    let (status, body) = match head.first().map(|line| line.split([' ', '?']).take(2).collect::<Vec<_>>()).as_deref() {
        Some(["GET", "/metrics" | "/"]) => ("200 OK", page.lock().unwrap_or_else(PoisonError::into_inner).clone()),
        _ => ("404 Not Found", "GET /metrics\n".to_owned()),
    };
    stream.set_write_timeout(Some(PATIENCE))?;
    let head = format!("Content-Type: {}\r\nContent-Length: {}", prometheus::TEXT_FORMAT, body.len());
    stream.write_all(format!("HTTP/1.1 {status}\r\n{head}\r\nConnection: close\r\n\r\n{body}").as_bytes())
}

fn render(group: &Group) -> prometheus::Result<String> {
    let (stats, registry) = (group.stats(), Registry::new());
    let rank = group.job_rank(group.rank()).unwrap_or(group.rank()).to_string();
    let add = |name: &str, help: &str, values: &[(Option<&str>, f64)]| {
        let options = Opts::new(name, help).namespace("wireup").const_label("rank", &rank);
        let labels = Vec::from_iter(values.iter().any(|(device, _)| device.is_some()).then_some("device"));
        let family: Box<dyn Collector> = if name.ends_with("_total") {
            let all = IntCounterVec::new(options, &labels)?;
            values.iter().for_each(|(device, value)| all.with_label_values(device.as_slice()).inc_by(*value as u64));
            Box::new(all)
        } else {
            let all = GaugeVec::new(options, &labels)?;
            values.iter().for_each(|(device, value)| all.with_label_values(device.as_slice()).set(*value));
            Box::new(all)
        };
        registry.register(family)
    };
    for (name, help, value) in [
        ("generation", "The number of the group's generation.", group.generation() as f64),
        ("members", "Ranks in this generation.", group.size().into()),
        ("waiting", "Processes that wait to be admitted.", group.waiting() as f64),
        ("failed_ranks_total", "Ranks that are known to have failed.", stats.failed_ranks as f64),
        ("sent_messages_total", "Messages that this rank has sent.", stats.messages_sent as f64),
        ("received_messages_total", "Messages that this rank has received.", stats.messages_received as f64),
    ] {
        add(name, help, &[(None, value)])?;
    }
    type Reading = fn(&DeviceStats) -> Option<f64>;
    let readings: [(&str, &str, Reading); 5] = [
        ("sent_bytes_total", "Bytes that this rank has sent over a device.", |it| Some(it.bytes.sent as f64)),
        ("received_bytes_total", "Bytes that it has received over a device.", |it| Some(it.bytes.received as f64)),
        ("rails_up", "Rails of a device that are ready.", |it| Some(it.rails_up as f64)),
        ("rails_down", "Rails of a device that should work, and do not.", |it| Some(it.rails_down as f64)),
        ("round_trip_seconds", "The longest round trip of a device's rails.", |it| Some(it.longest_rtt?.as_secs_f64())),
    ];
    for (name, help, read) in readings {
        let values = stats.devices.iter().filter_map(|(device, it)| Some((Some(device.as_str()), read(it)?)));
        add(name, help, &values.collect::<Vec<_>>())?;
    }
    TextEncoder::new().encode_to_string(&registry.gather())
}
