//! The transports and devices that UCX has, and which of them wireup's settings leave it.

use crate::host::Host;

/// One of UCX's transports on one device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resource {
    /// UCX's name for the transport, such as `tcp`, `posix` or `rc_verbs`.
    pub transport: String,
    /// UCX's name for the device, such as `eth0`, `memory` or `mlx5_0:1`.
    pub device: String,
    /// Whether UCX is allowed to choose it for a link.
    pub used: bool,
    /// Why, or why not.
    pub reason: String,
}

impl Resource {
    pub(crate) fn is_rdma(&self) -> bool {
        self.transport != "tcp" && self.device.contains(':')
    }

    /// Whether `UCX_NET_DEVICES` governs it.
    pub(crate) fn is_network(&self) -> bool {
        self.transport == "tcp" || self.is_rdma()
    }

    pub(crate) fn is_shared_memory(&self) -> bool {
        matches!(&*self.transport, "posix" | "sysv" | "xpmem")
    }

    /// Whether a message can arrive by it and wake nobody. EFA's `srd` has no events, and UCX chooses it regardless.
    pub(crate) fn needs_polling(&self) -> bool {
        self.used && self.transport == "srd"
    }

    /// Whether messages can travel by it, and not only the payloads that they announce.
    pub(crate) fn carries_messages(&self) -> bool {
        self.used && (self.is_network() || self.is_shared_memory())
    }
}

/// What decides among the resources.
pub struct Policy<'a> {
    pub host: &'a Host,
    /// wireup's RDMA devices, each `name` or `name:port`.
    pub rdma_devices: Option<Vec<&'a str>>,
    /// Whether the user has named devices to UCX itself.
    pub devices_named: bool,
    /// Whether the user has kept shared memory from reporting errors.
    pub shared_memory_barred: bool,
}

/// Judges the resources in `description`, which is what `ucp_context_print_info` prints.
pub fn judge(description: &str, policy: &Policy) -> Vec<Resource> {
    let mut resources: Vec<Resource> = description
        .lines()
        .filter(|line| line.split_whitespace().nth(1) == Some("resource"))
        .filter_map(|line| line.split_whitespace().last()?.split_once('/'))
        .map(|(transport, device)| Resource {
            transport: transport.to_owned(),
            device: device.to_owned(),
            used: true,
            reason: String::new(),
        })
        .collect();
    let only_rdma = !resources.iter().any(|resource| resource.carries_messages() && !resource.is_rdma());
    for resource in &mut resources {
        let verdict = verdict(resource, policy, only_rdma);
        resource.used = verdict.is_ok();
        resource.reason = verdict.unwrap_or_else(|reason| reason).to_owned();
    }
    resources
}

fn verdict<'a>(resource: &Resource, policy: &Policy<'a>, only_rdma: bool) -> Result<&'a str, &'a str> {
    if resource.transport == "tcp" {
        // UCX listens on an interface's first address, whichever of its addresses the filter meant.
        return match policy.host.0.iter().find(|interface| interface.name == resource.device) {
            Some(interface) => interface.unused.as_deref().map_or(Ok("an allowed interface"), Err),
            None => Err("has no usable address"),
        };
    }
    if resource.is_rdma() {
        let name = resource.device.split(':').next().unwrap_or_default();
        return match &policy.rdma_devices {
            Some(list) if list.contains(&name) || list.contains(&&*resource.device) => Ok("named as an RDMA device"),
            Some(_) => Err("not among the RDMA devices named"),
            None if policy.host.is_loopback_only() && !policy.devices_named && !only_rdma => {
                Err("only loopback is in use, and the device was not named")
            }
            None => Ok("an active RDMA port"),
        };
    }
    if resource.transport == "self" {
        Err("cannot report a failed peer")
    } else if resource.is_shared_memory() && policy.shared_memory_barred {
        Err("cannot report a failed peer while UCX_MM_ERROR_HANDLING is off")
    } else if resource.is_shared_memory() {
        Ok("shared memory, within this host")
    } else {
        Ok("large payloads, within this host")
    }
}

/// The `transport/device` of each lane in `description`, which is what `ucp_ep_print_info` prints.
pub fn lanes(description: &str) -> Vec<&str> {
    let mut lanes = Vec::new();
    for line in description.lines().filter(|line| line.contains("lane[")) {
        // "#   lane[0]:  2:sysv/memory.0 md[2] -> ...": a resource's index, its name, and a path's index.
        let word = line.split_whitespace().take_while(|word| *word != "->").find(|word| word.contains('/'));
        let name = word.and_then(|word| Some(word.split_once(':')?.1.rsplit_once('.')?.0));
        lanes.extend(name.filter(|name| !lanes.contains(name)));
    }
    lanes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::tests::host;

    fn used(host: &Host, rdma_devices: Option<Vec<&str>>, all: &[&str]) -> Vec<String> {
        let text: String =
            all.iter().map(|name| format!("#      resource 1  :  md 1  dev 1  flags -- {name}\n")).collect();
        let policy = Policy { host, rdma_devices, devices_named: false, shared_memory_barred: false };
        judge(&text, &policy).into_iter().filter(|found| found.used).map(|found| found.device).collect()
    }

    #[test]
    fn devices_follow_the_settings() {
        let all = ["self/memory0", "tcp/lo", "tcp/eth0", "tcp/eth1", "rc_verbs/a:1", "rc_verbs/b:1", "posix/memory"];
        assert_eq!(used(&host(&["eth1"]), None, &all), ["eth1", "a:1", "b:1", "memory"]);
        assert_eq!(used(&host(&["eth1"]), Some(vec!["b", "a:2"]), &all), ["eth1", "b:1", "memory"]);
        assert_eq!(used(&host(&["lo"]), None, &all), ["lo", "memory"]);
        assert_eq!(used(&host(&["lo"]), Some(vec!["a:1"]), &all), ["lo", "a:1", "memory"]);
        assert_eq!(used(&host(&["lo"]), None, &["rc_verbs/a:1"]), ["a:1"]);
    }

    #[test]
    fn an_efa_instance_is_polled_unless_its_devices_are_left_out() {
        let all = ["tcp/ens5", "ud_verbs/rdmap16s27:1", "srd/rdmap16s27:1", "srd/rdmap32s27:1", "posix/memory"];
        let text: String = all.iter().map(|name| format!("# resource 1 : md 1 dev 1 flags -- {name}\n")).collect();
        let polled = |interface| {
            let host = &host(&[interface]);
            let policy = Policy { host, rdma_devices: None, devices_named: false, shared_memory_barred: false };
            judge(&text, &policy).into_iter().filter(Resource::needs_polling).map(|it| it.device).collect::<Vec<_>>()
        };
        assert_eq!(polled("eth0"), ["rdmap16s27:1", "rdmap32s27:1"]);
        assert_eq!(polled("lo"), [""; 0]);
    }

    #[test]
    fn lanes_are_named_once_each() {
        let text = "# lane[0]: cm tcp\n# lane[1]:  2:rc_verbs/mlx5_0:1.0 md[2] -> md[2]/ib/sysdev[255] am\n\
                    # lane[2]:  2:rc_verbs/mlx5_0:1.1 md[2] -> md[2]/ib\n# lane[3]: 11:tcp/eth0.7.0 md[1] -> md[1]/tcp\n";
        assert_eq!(lanes(text), ["rc_verbs/mlx5_0:1", "tcp/eth0.7"]);
    }
}
