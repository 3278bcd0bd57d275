//! Which programs `hw-test` runs, and with what settings.

use std::path::Path;

use anyhow::Result;

use super::setup::{Args, Place, Transport, devices};
use crate::bindings::{self, Installed};
use crate::build::Artifacts;
use crate::shell;

/// A name, a command, and text that its output must contain. A tuple, so that it can be sent to the guest as JSON.
pub type Step = (String, Vec<String>, Option<String>);

/// The group tests that are about moving data. The others are about joining, which is always over TCP.
const GROUP_TESTS: &str = "messages:: collectives::";
/// Of those, the ones that move too much for an emulated device.
const HEAVY_GROUP_TESTS: &[&str] = &["gibibyte", "large_unread", "large_borrowed", "lose_nothing", "127_senders"];

struct Plan {
    transport: &'static str,
    settings: Vec<String>,
    steps: Vec<Step>,
}

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

impl Plan {
    /// The settings go through `env`, since not every launcher passes the environment on.
    fn add(&mut self, name: &str, launcher: &[String], program: &Path, args: &str) -> &mut Step {
        let program = [program.to_string_lossy().into_owned()];
        let command = [launcher, &["env".to_owned()], &self.settings, &program, &words(args)].concat();
        self.steps.push_mut((format!("{}: {name}", self.transport), command, None))
    }

    fn test(&mut self, name: &str, program: &Path, args: &str) {
        self.add(name, &[], program, &format!("--include-ignored --test-threads=1 {args}"));
    }
}

pub fn steps(args: &Args, place: Place, built: &Artifacts) -> Result<Vec<Step>> {
    let (wireup, guest) = (built.wireup()?, place == Place::Guest);
    let transport = if args.transport == Transport::Verbs { "verbs" } else { "ucx" };
    let mut plan = Plan { transport, settings: settings(args, guest), steps: Vec::new() };
    let local =
        |ranks: u32| [vec![wireup.to_string_lossy().into_owned()], words(&format!("run -n {ranks} --"))].concat();

    if place != Place::LauncherOnly {
        plan.add("devices", &[], wireup, "devices");
        if args.transport == Transport::Verbs {
            let jobs = built.test("wireup-cli", "verbs")?;
            plan.test(
                "memory keys and a failed device",
                built.test("wireup-verbs", "wireup_verbs")?,
                "key_tests:: failure_tests::",
            );
            plan.test("conformance", built.test("wireup-verbs", "conformance")?, "");
            plan.test("jobs", jobs, "device::");
            plan.test("agents", built.test("wireup-agent", "verbs")?, "");
            if guest {
                let Installed { harness, plugin, .. } = bindings::install(shell::target_dir().join("installed"))?;
                let scene =
                    "NCCL_IB_HCA=^=rxe0 WIREUP_TRANSPORT=verbs WIREUP_INTERFACES=lo bindings/nccl/tests/on-one-host";
                plan.add(
                    "NCCL plugin",
                    &[],
                    Path::new("env"),
                    &format!("{scene} {} {} 1", harness.display(), plugin.display()),
                )
                .2 = Some("device 0: rxe1".to_owned());
                plan.test("user namespace", built.test("wireup-verbs", "wireup_verbs")?, "locked::");
                plan.test("links with faults", built.test("wireup-verbs", "guest")?, "");
                plan.test("jobs with faults", jobs, if args.slow { "guest::" } else { "guest:: --skip slow_" });
            }
        } else {
            plan.test("conformance", built.test("wireup-ucx", "conformance")?, "environment::");
            plan.test("stalled peers", built.test("wireup-ucx", "peers")?, "environment::");
        }
        let heavy = HEAVY_GROUP_TESTS.iter().filter(|_| guest);
        let filters = heavy.fold(GROUP_TESTS.to_owned(), |filters, test| format!("{filters} --skip {test}"));
        // Each UCX worker registers tens of megabytes, which takes the guest seconds.
        if args.transport == Transport::Verbs || !guest || args.slow {
            plan.settings.push(format!("WIREUP_TEST_TRANSPORT={transport}"));
            // They expect one rail between two ranks.
            let device = args.device.clone().or_else(|| devices().into_iter().min().filter(|_| !guest));
            let device = device.unwrap_or_else(|| "rxe0".to_owned());
            let port = if device.contains(':') { "" } else { ":1" };
            plan.settings.push(format!("WIREUP_RDMA_DEVICES={device}{port}"));
            plan.test("group", built.test("wireup-group", "group")?, &filters);
            plan.settings.truncate(plan.settings.len() - 2);
        }
    }

    let launcher = args.launcher.as_deref().map_or_else(|| local(2), words);
    if args.transport == Transport::Verbs {
        let device = args.device.as_deref().and_then(|device| device.split(':').next()).unwrap_or_default();
        plan.add("own queue pairs", &launcher, built.example("wireup-verbs", "own_queue_pairs")?, device);
    }
    plan.settings.extend([format!("WIREUP_TRANSPORT={transport}"), "WIREUP_TIMEOUT=5m".to_owned()]);
    plan.settings.push("WIREUP_SHARED_MEMORY=off".to_owned());
    plan.settings.extend(guest.then(|| "WIREUP_PEER_TIMEOUT=5m".to_owned()));
    if args.transport == Transport::Ucx && place != Place::LauncherOnly {
        plan.add("16 ranks on RDMA", &[], wireup, "check -n 16 --json").2 = Some("rc_".to_owned());
    }
    if guest {
        // The guest's fabric takes any of these, so this shows that the device and UCX do.
        let tuned = "TRAFFIC_CLASS=106 SERVICE_LEVEL=3 PKEY=0xffff GID=1 RETRY_TIME=30s RELAXED_ORDERING=off";
        plan.settings.extend(words(tuned).iter().map(|setting| format!("WIREUP_RDMA_{setting}")));
    }
    let (steps, window) = if guest { (100, 2) } else { (10_000, 64) };
    plan.add("launched check", &launcher, wireup, if guest { "check" } else { "check --bandwidth" });
    plan.add("launched ping-pong", &launcher, wireup, &format!("bench latency --verify --steps {steps}"));
    let stream = format!("bench stream --verify --bytes 1048576 --warmup 1 --steps {window} --window {window}");
    plan.add("launched stream", &launcher, wireup, &stream);

    plan.steps.retain(|(name, ..)| args.only.as_ref().is_none_or(|only| name.contains(only)));
    Ok(plan.steps)
}

fn settings(args: &Args, guest: bool) -> Vec<String> {
    let device = args.device.as_deref();
    if args.transport == Transport::Verbs {
        return device.map(|device| format!("WIREUP_RDMA_DEVICES={device}")).into_iter().collect();
    }
    let port = |device: &str| if device.contains(':') { device.to_owned() } else { format!("{device}:1") };
    let device = device.or(guest.then_some("rxe0")).map(|device| format!("UCX_NET_DEVICES={}", port(device)));
    // Without the second of these, UCX's wire-up over Soft-RoCE hangs.
    let transports = if guest { "UCX_TLS=rc_v,ud_v UCX_UD_VERBS_ETH_DGID_CHECK=n" } else { "UCX_TLS=rc" };
    words(transports).into_iter().chain(device).collect()
}
