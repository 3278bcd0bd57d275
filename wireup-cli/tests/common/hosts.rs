//! Test hosts: network namespaces that reach each other and nothing else. They need root.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use super::{Launch, WIREUP, clean};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../xtask/scripts/hosts");

/// Hosts that last until this is dropped.
///
/// Rail `R` of host `H` is the interface `railR` with the address `10.77.R.(H+1)/24`, on the bridge `brR`. The
/// bridge's end of that link is `hHrR`. All hosts have this machine's name.
pub struct Hosts {
    holder: Child,
}

impl Hosts {
    /// Where rank 0 listens if it runs on host 0.
    pub const ROOT: &str = "10.77.0.1:29500";

    pub fn new(hosts: u32, rails: u32) -> Hosts {
        Hosts::shaped(hosts, rails, "")
    }

    /// With what each host sends on each rail limited to `rate`, such as `200mbit`.
    pub fn shaped(hosts: u32, rails: u32, rate: &str) -> Hosts {
        // The shell holds the namespaces open until its input closes, which also happens if the test is killed.
        let mut holder = Command::new(SCRIPT)
            .args([&hosts.to_string(), &rails.to_string(), "sh", "-c", "echo ready; read _"])
            .env("RATE", rate)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("cannot start the script for test hosts");
        let mut line = String::new();
        BufReader::new(holder.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let hosts = Hosts { holder };
        assert_eq!(line, "ready\n", "cannot make test hosts: they need root, unshare and iproute2");
        // Commands stay in the test's pid namespace, so that it can signal them. Their /proc must be of that one.
        hosts.switch_sh("mount -t proc proc /proc");
        hosts
    }

    /// `program` beside the bridges, where `ip netns exec hH` enters a host.
    pub fn at_switch(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = clean("nsenter");
        command.args(["--net", "--mount", "--target", &self.holder.id().to_string(), "--"]).arg(program);
        command
    }

    /// `program` on `host`. Nothing forks on the way, so the started process is the program itself.
    pub fn command(&self, host: u32, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.at_switch("ip");
        command.args(["netns", "exec", &format!("h{host}")]).arg(program);
        command
    }

    /// `wireup ARGS` on `host`, where `args` is split at spaces.
    pub fn wireup(&self, host: u32, args: &str) -> Command {
        let mut command = self.command(host, WIREUP);
        command.args(args.split_whitespace());
        command
    }

    /// Runs a shell script on `host`, which must succeed, and returns its output.
    #[track_caller]
    pub fn sh(&self, host: u32, script: &str) -> String {
        self.command(host, "sh").args(["-ec", script]).finish().expect(0).stdout
    }

    /// Runs a shell script beside the bridges, which must succeed, and returns its output.
    #[track_caller]
    pub fn switch_sh(&self, script: &str) -> String {
        self.at_switch("sh").args(["-ec", script]).finish().expect(0).stdout
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        drop(self.holder.stdin.take());
        let _ = self.holder.wait();
    }
}
