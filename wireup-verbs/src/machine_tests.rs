//! Every choice, from the devices' tables to the rails that are dialled, on descriptions of real machines.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use wireup_core::internal::{Advert, Reader, Tier, match_rails};
use wireup_os::rdma::{Gid, Hints, Tuning};

use crate::choice::{End, Fabric, GidEntry, PortFacts, choose_path};
use crate::host::{self, Address};
use crate::partition;
use crate::ports::{Listed, Policy, Port, Tables, UNCONNECTED};

const ACTIVE: PortFacts = PortFacts {
    active: true,
    initializing: false,
    ethernet: false,
    needs_global_route: false,
    lid: 1,
    mtu_bytes: 4096,
};
const DEFAULT_PREFIX: u64 = 0xfe80 << 48;
/// A DGX H100's ports to the compute fabric, in the order of their names.
const COMPUTE: [&str; 8] = ["mlx5_0", "mlx5_10", "mlx5_11", "mlx5_3", "mlx5_4", "mlx5_5", "mlx5_6", "mlx5_9"];

/// What one network namespace sees.
#[derive(Clone, Default)]
struct Machine {
    network: u64,
    ports: Vec<Listed>,
    addresses: Vec<Address>,
    tuning: Tuning,
}

impl Machine {
    fn new(network: u64) -> Machine {
        Machine { network, ..Machine::default() }
    }

    fn port(mut self, name: &str, tables: Result<Tables, String>) -> Machine {
        self.ports.push(Listed { name: name.into(), position: Some(0), tables });
        self.ports.sort_by(|a, b| a.name.cmp(&b.name));
        self
    }

    fn infiniband(self, name: &str, prefix: u64, keys: &[u16]) -> Machine {
        let guid = 0xa088_c203_0000_0000 | self.network << 8 | self.ports.len() as u64;
        let gid = Ipv6Addr::from_bits(u128::from(prefix) << 64 | u128::from(guid));
        let gids = vec![GidEntry { index: 0, gid, fabric: Fabric::InfiniBand, interface_index: 0 }];
        self.port(name, Ok(Tables { facts: ACTIVE, gids, keys: keys.to_vec() }))
    }

    /// A ConnectX port, which lists each address as RoCE v1 and then as v2. They need not be this namespace's.
    fn roce(self, name: &str, ips: &[&str]) -> Machine {
        let gid = |ip: &str| ip.parse().unwrap_or_else(|_| format!("::ffff:{ip}").parse().unwrap());
        let both = ips.iter().flat_map(|ip| [Fabric::RoceV1, Fabric::RoceV2].map(|fabric| (gid(ip), fabric)));
        // Each namespace counts its interfaces from the same start.
        let gids = both.zip(0..).map(|((gid, fabric), index)| GidEntry { index, gid, fabric, interface_index: 2 });
        let facts = PortFacts { ethernet: true, ..ACTIVE };
        self.port(name, Ok(Tables { facts, gids: gids.collect(), keys: Vec::new() }))
    }

    fn address(mut self, ip: &str, prefix: u8) -> Machine {
        let (interface, ip) = ("eth0".to_owned(), ip.parse().unwrap());
        self.addresses.push(Address { interface, interface_index: 2, ip, prefix, up: true, physical: true });
        self
    }

    fn tuned(&self, tuning: Tuning) -> Machine {
        Machine { tuning, ..self.clone() }
    }

    fn hinted(&self, hints: Hints) -> Machine {
        self.tuned(Tuning { hints, ..Tuning::default() })
    }

    fn tables(&mut self, name: &str) -> &mut Tables {
        self.ports.iter_mut().find(|port| port.name == name).unwrap().tables.as_mut().unwrap()
    }

    fn policy(&self) -> Policy<'_> {
        Policy { addresses: &self.addresses, filter: None, tuning: &self.tuning, devices_named: false }
    }

    fn survey(&self, name: &str) -> Port {
        self.policy()
            .judge(self.ports.clone())
            .into_iter()
            .map(|(port, _)| port)
            .find(|port| port.name == name)
            .unwrap()
    }

    fn rails(&self) -> Vec<(String, GidEntry)> {
        self.policy()
            .judge(self.ports.clone())
            .into_iter()
            .filter_map(|(port, entry)| Some((port.name, entry?)))
            .collect()
    }

    /// As a peer receives it.
    fn advert(&self) -> Advert {
        let mut nics: Vec<_> = self.rails().iter().map(|(name, entry)| self.policy().nic(name, entry)).collect();
        nics.iter_mut().for_each(|nic| nic.locator = vec![1]);
        let mut bytes = Vec::new();
        Advert { network: self.network, nics, ..Advert::default() }.encode(&mut bytes);
        Advert::decode(&mut Reader(&bytes)).unwrap()
    }

    /// The index and value of the P_Key that its first rail uses with that of `peer`.
    fn partition_with(&self, peer: &Machine) -> Result<(u16, u16), String> {
        let [(keys, ours), (_, theirs)] = [self, peer].map(|machine| {
            let (name, GidEntry { gid, fabric, .. }) = machine.rails().remove(0);
            let usable = partition::usable(&machine.clone().tables(&name).keys, &machine.tuning);
            let (keys, needs_global_route) = (usable.iter().map(|it| it.key).collect(), false);
            (
                usable,
                End { name, fabric, gid, lid: 1, needs_global_route, mtu_bytes: 4096, queue_pair: 1, psn: 0, keys },
            )
        });
        let key = keys[choose_path(&ours, 0, &theirs)?.key.unwrap()];
        Ok((key.index, key.key))
    }
}

/// The pairs of devices down to `tier`, after checking that the other end has the same.
fn pairs(a: &Machine, b: &Machine, tier: Tier) -> Vec<(String, String)> {
    let (a, b) = (a.advert(), b.advert());
    let ours = match_rails(&a, &b, true, false);
    let theirs = match_rails(&b, &a, false, false);
    assert!(ours.iter().map(|c| (c.local, c.remote, c.tier)).eq(theirs.iter().map(|c| (c.remote, c.local, c.tier))));
    let name = |advert: &Advert, index: u8| advert.nics[usize::from(index)].name.clone();
    ours.iter().filter(|c| c.tier <= tier).map(|c| (name(&a, c.local), name(&b, c.remote))).collect()
}

fn alike(names: &[&str]) -> Vec<(String, String)> {
    names.iter().map(|&name| (name.into(), name.into())).collect()
}

fn dgx(host: u64) -> Machine {
    let (local, ip) = (format!("fe80::{host}"), format!("10.0.0.{host}"));
    let machine = Machine::new(host).roce("mlx5_1", &[&local, &ip]).address(&local, 64).address(&ip, 24);
    COMPUTE.iter().fold(machine, |machine, name| machine.infiniband(name, DEFAULT_PREFIX, &[0xffff, 0, 0]))
}

/// Eight ports, each on a /31 to the switch of its rail.
fn rail_optimised(host: u64) -> Machine {
    (0..8).fold(Machine::new(host).address(&format!("192.168.0.{host}"), 24), |machine, rail| {
        let (local, ip) = (format!("fe80::{rail}:{host}"), format!("10.{rail}.0.{}", 2 * host));
        machine.roce(&format!("mlx5_{rail}"), &[&local, &ip]).address(&local, 64).address(&ip, 31)
    })
}

fn partitioned(host: u64, keys: &[u16]) -> Machine {
    Machine::new(host).infiniband("mlx5_0", DEFAULT_PREFIX, keys)
}

#[test]
fn a_dgx_uses_its_eight_infiniband_ports_before_its_ethernet_port() {
    assert_eq!(pairs(&dgx(1), &dgx(2), Tier::Direct), alike(&[&COMPUTE[..], &["mlx5_1"]].concat()));
    let all = pairs(&dgx(1), &dgx(2), Tier::LastResort);
    assert!(all.iter().all(|(a, b)| (a == "mlx5_1") == (b == "mlx5_1")), "{all:?}");
}

#[test]
fn a_spare_infiniband_port_is_not_paired_across_rails() {
    let mut lame = dgx(2);
    lame.tables("mlx5_0").facts.active = false;
    assert_eq!(pairs(&dgx(1), &lame, Tier::Routed), alike(&[&COMPUTE[1..], &["mlx5_1"]].concat()));
}

#[test]
fn infiniband_ports_pair_by_subnet_prefix_before_name() {
    let host = |host, prefixes: [u64; 2]| {
        let machine = Machine::new(host).infiniband("mlx5_0", DEFAULT_PREFIX + prefixes[0], &[0xffff]);
        machine.infiniband("mlx5_1", DEFAULT_PREFIX + prefixes[1], &[0xffff])
    };
    let crossed = [("mlx5_0".into(), "mlx5_1".into()), ("mlx5_1".into(), "mlx5_0".into())];
    assert_eq!(pairs(&host(1, [1, 2]), &host(2, [2, 1]), Tier::Fallback), crossed);
    assert!(host(1, [1, 2]).partition_with(&host(2, [3, 4])).unwrap_err().contains("different InfiniBand subnets"));
}

#[test]
fn a_subnet_management_interface_is_no_rail() {
    let machine = dgx(1).infiniband("smi0", DEFAULT_PREFIX, &[0xffff]);
    assert_eq!((machine.rails().len(), &*machine.survey("smi0").reason), (9, "a subnet management interface"));
}

#[test]
fn a_rail_optimised_host_pairs_rail_to_rail_and_dials_from_each_port() {
    let (a, b) = (rail_optimised(1), rail_optimised(2));
    let names: Vec<String> = (0..8).map(|rail| format!("mlx5_{rail}")).collect();
    assert_eq!(pairs(&a, &b, Tier::Routed), alike(&names.iter().map(String::as_str).collect::<Vec<_>>()));
    for ((_, ours), (_, theirs)) in a.rails().into_iter().zip(b.rails()) {
        assert_eq!((ours.index, ours.fabric), (3, Fabric::RoceV2));
        let (ours, theirs) = (ours.gid.to_canonical(), theirs.gid.to_canonical());
        let source = |filter: Option<&str>| {
            let filter = filter.map(|filter| filter.parse().unwrap());
            let listening = |machine: &Machine, gid| host::side_addresses(&machine.addresses, gid, filter.as_ref());
            let to: Vec<_> = listening(&b, theirs).into_iter().map(|ip| SocketAddr::new(ip, 1)).collect();
            host::side_source(&to, theirs, ours, listening(&a, ours).contains(&ours))
        };
        assert_eq!([source(None), source(Some("192.168.0.0/24"))], [Some(ours), None]);
    }
}

#[test]
fn both_ends_find_a_partition_that_they_can_talk_in() {
    // Tenants are limited members of the default partition, and have their own at any index.
    let (a, b) = (partitioned(1, &[0x7fff, 0x8003, 0, 0x8002]), partitioned(2, &[0x7fff, 0x8002, 0x8004]));
    assert_eq!([a.partition_with(&b), b.partition_with(&a)], [Ok((3, 0x8002)), Ok((1, 0x8002))]);
    let storage = partitioned(3, &[0xffff]);
    assert_eq!([a.partition_with(&storage), storage.partition_with(&a)], [Ok((0, 0x7fff)), Ok((0, 0xffff))]);
    let why = a.partition_with(&partitioned(4, &[0x7fff, 0x8005])).unwrap_err();
    assert!(why.contains("0x8003 0x8002 0x7fff against 0x8005 0x7fff"), "{why}");

    let (a, b) = (partitioned(1, &[0x8002, 0x8003]), partitioned(2, &[0x8003, 0x8002]));
    assert_eq!([a.partition_with(&b), b.partition_with(&a)], [Ok((0, 0x8002)), Ok((1, 0x8002))]);
    assert!(partitioned(1, &[0, 0x8000]).survey("mlx5_0").reason.contains("no partition"));
}

#[test]
fn a_p_key_is_obeyed_and_nccls_index_is_preferred() {
    let machine = partitioned(1, &[0xffff, 0x8002, 0x0003]);
    let chosen = |machine: Machine| machine.partition_with(&machine);
    let key = |key| machine.tuned(Tuning { partition_key: Some(key), ..Tuning::default() });
    let index = |index| machine.hinted(Hints { partition_index: Some(index), ..Hints::default() });
    assert_eq!(
        [chosen(machine.clone()), chosen(key(2)), chosen(index(1))],
        [Ok((0, 0xffff)), Ok((1, 0x8002)), Ok((1, 0x8002))]
    );
    assert_eq!([chosen(index(2)), chosen(index(0x8002))], [Ok((0, 0xffff)), Ok((0, 0xffff))]);
    assert!(index(9).survey("mlx5_0").reason.contains("NCCL_IB_PKEY=9 is passed over"));
    assert_eq!(
        key(0x8009).survey("mlx5_0").reason,
        "WIREUP_RDMA_PKEY=0x8009 is not among its P_Keys: 0xffff 0x8002 0x0003"
    );
}

#[test]
fn an_efa_instance_has_no_rail_and_is_sent_to_ucx() {
    let machine =
        Machine::new(1).port("rdmap16s27", Err(UNCONNECTED.into())).port("rdmap32s27", Err(UNCONNECTED.into()));
    assert!(machine.rails().is_empty() && machine.survey("rdmap16s27").reason.contains("WIREUP_TRANSPORT=ucx"));
}

#[test]
fn pods_with_a_virtual_function_each_leave_the_others_alone() {
    let pod = |pod: u64| {
        let adapter = Machine::new(pod).roce("mlx5_0", &["fe80::9", "10.0.0.9"]);
        let adapter = adapter.roce("mlx5_2", &["fe80::1", "10.0.0.1"]).roce("mlx5_3", &["fe80::2", "10.0.0.2"]);
        adapter.address(&format!("fe80::{pod}"), 64).address(&format!("10.0.0.{pod}"), 24)
    };
    assert_eq!(pairs(&pod(1), &pod(2), Tier::LastResort), [("mlx5_2".into(), "mlx5_3".into())]);
    assert!(pod(1).survey("mlx5_3").reason.contains("no address of this network namespace"));
}

#[test]
fn pods_on_one_function_each_take_their_own_gid() {
    let table = ["fe80::9", "10.0.0.9", "fe80::1", "10.0.0.1", "fe80::2", "10.0.0.2"];
    let pod = |pod: u64| Machine::new(pod).roce("mlx5_0", &table).address(&format!("10.0.0.{pod}"), 24);
    assert_eq!([pod(1), pod(2)].map(|pod| pod.survey("mlx5_0").gid_index), [Some(7), Some(11)]);
    let hinted = pod(2).hinted(Hints { gid: Some(Gid::Index(3)), ..Hints::default() }).survey("mlx5_0");
    assert!(hinted.gid_index == Some(11) && hinted.reason.contains("NCCL_IB_GID_INDEX=3 is passed over"));
    assert_eq!(pairs(&pod(1), &pod(2), Tier::Direct), alike(&["mlx5_0"]));
}

#[test]
fn containers_that_share_an_adapter_and_its_gids_reach_each_other_and_the_host() {
    let container = |number: u64| {
        Machine { network: number, addresses: Vec::new(), ..dgx(1) }.address(&format!("172.17.0.{number}"), 16)
    };
    let all = alike(&[&COMPUTE[..], &["mlx5_1"]].concat());
    assert_eq!(pairs(&container(2), &container(3), Tier::Direct), all);
    assert_eq!(pairs(&container(2), &dgx(1), Tier::Direct), all);
}

#[test]
fn a_gid_is_obeyed_and_nccls_is_preferred_among_equals() {
    let ips = ["fe80::1", "10.0.0.1", "10.1.0.1", "fd00::1"];
    let machine = ips.iter().fold(Machine::new(1).roce("mlx5_0", &ips), |machine, ip| machine.address(ip, 24));
    let within = |ip: &str, prefix| Gid::Within(ip.parse::<IpAddr>().unwrap(), prefix);
    let set = |gid| machine.tuned(Tuning { gid: Some(gid), ..Tuning::default() }).survey("mlx5_0");
    let hinted = |gid| machine.hinted(Hints { gid: Some(gid), ..Hints::default() }).survey("mlx5_0");
    for (gid, as_setting, as_hint) in [
        (Gid::Index(5), Some(5), 5),
        (Gid::Index(4), Some(4), 3),
        (Gid::Index(1), Some(1), 3),
        (Gid::Index(40), None, 3),
        (within("10.1.0.0", 16), Some(5), 5),
        (within("::", 0), Some(7), 7),
        (within("10.9.0.0", 16), None, 3),
    ] {
        assert_eq!((set(gid).gid_index, hinted(gid).gid_index), (as_setting, Some(as_hint)), "{gid:?}");
    }
    assert!(set(Gid::Index(40)).reason.starts_with("WIREUP_RDMA_GID matches none of its GIDs: 0=fe80::1"));
    assert_eq!(dgx(1).tuned(Tuning { gid: Some(Gid::Index(3)), ..Tuning::default() }).rails().len(), 9);
}

#[test]
fn no_hint_costs_a_rail() {
    for machine in [dgx, rail_optimised, |host| partitioned(host, &[0x7fff, 0x8002])] {
        let plain = pairs(&machine(1), &machine(2), Tier::Routed);
        for number in [0, 1, 2, 3, 4, 255] {
            let hints =
                Hints { gid: Some(Gid::Index(number)), partition_index: Some(number.into()), ..Hints::default() };
            let (a, b) = (machine(1).hinted(hints), machine(2));
            assert_eq!(pairs(&a, &b, Tier::Routed), plain);
            assert!(a.rails()[0].1.fabric != Fabric::InfiniBand || a.partition_with(&b).is_ok());
        }
    }
}
