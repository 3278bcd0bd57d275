use std::net::{IpAddr, SocketAddr};

use proptest::collection::vec;
use proptest::prelude::*;

use super::seeded;
use crate::channel::offer::{MAX_OFFER_BYTES, RootOffer};
use crate::fuzz;
use crate::nodelist::expand_list;

#[test]
fn node_lists_keep_their_padding() {
    for (list, names) in [
        ("a,b", "a b"),
        ("gpu[1,2]", "gpu1 gpu2"),
        ("my-node-a[810-811]", "my-node-a810 my-node-a811"),
        ("n1,m[001,003-004],z", "n1 m001 m003 m004 z"),
        ("r1n[0010,0011],r2n0005", "r1n0010 r1n0011 r2n0005"),
        ("n[9-10,099-100]", "n9 n10 n099 n100"),
        ("r[1-2]n[3,5]-ib x", "r1n3-ib r1n5-ib r2n3-ib r2n5-ib x"),
    ] {
        assert_eq!(expand_list(list).unwrap().join(" "), names);
    }
}

#[test]
fn broken_and_boundless_node_lists_are_refused() {
    let long = format!("{}[0-999999]", "n".repeat(200));
    for list in ["n[", "n]", "n[]", "n[2-1]", "n[a]", "n[[1]]", "n[1,]", "n[0-18446744073709551615]", &long] {
        assert!(expand_list(list).is_err(), "{list}");
    }
}

#[test]
fn loopback_is_offered_only_when_there_is_nothing_else() {
    let [lo, lo6, nic] = ["127.0.0.1:1", "[::1]:2", "10.0.0.1:3"].map(|address| address.parse().unwrap());
    assert_eq!(RootOffer::new(vec![lo, nic, lo6]).encode(), "wireup1,,,10.0.0.1:3");
    assert_eq!(RootOffer::new(vec![lo, lo6]).addresses, [lo, lo6]);
}

const VARIABLES: &str = "(WIREUP_(RANK|SIZE|ROOT|ROOT_FD|TIMEOUT|RDMA_DEVICES|LISTEN_PORTS|.{0,3})|RANK|WORLD_SIZE|\
    MASTER_(ADDR|PORT)|PMI_(RANK|SIZE|FD)|PMIX_RANK|TORCHELASTIC_(RUN_ID|USE_AGENT_STORE)|\
    SLURM_(GTIDS|DISTRIBUTION|DIST_PLANESIZE|STEP_TASKS_PER_NODE|STEP_NODELIST|STEP_ID))";
const VALUES: &str = r"([0-9]|[1-4],[1-4]|[1-3]\(x[0-3]\)|plane|cyclic|True|n\[1-[0-3]\]|a:[0-9]|.{0,4})";

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn an_offer_fits_a_pmi_line_and_is_read_back(addresses in vec((any::<IpAddr>(), any::<u16>()), 1..24)) {
        let mut offer = RootOffer::new(addresses.into_iter().map(SocketAddr::from).collect());
        offer.generate_secret().and_then(|()| offer.generate_attempt(u32::MAX)).unwrap();
        let text = offer.encode();
        prop_assert!(text.len() <= MAX_OFFER_BYTES && !text.contains([' ', '=', ';']));
        let read = RootOffer::decode(&text).unwrap();
        prop_assert_eq!((&read.secret, &read.attempt), (&offer.secret, &offer.attempt));
        let kept = offer.addresses.len().min(11);
        prop_assert_eq!(&read.addresses[..kept], &offer.addresses[..kept]);
    }

    #[test]
    fn a_range_names_each_number_once(prefix in "[a-z-]{0,5}", low in 0u32..1200, len in 0u32..40, width in 0usize..6) {
        let names: Vec<_> = (low..=low + len).map(|number| format!("{prefix}{number:0width$}")).collect();
        prop_assert_eq!(expand_list(&format!("{prefix}[{low:0width$}-{:0width$}]", low + len)), Ok(names));
    }

    #[test]
    fn no_text_upsets_a_parser(text in r"([\[\]:,=*%@#. \n-]|[0-9]|n|ms|tcp://|wireup1,|.){0,24}", bytes: Vec<u8>) {
        fuzz::parse_everything(text.as_bytes());
        fuzz::parse_everything(&bytes);
    }

    #[test]
    fn no_environment_upsets_the_settings(variables in vec((VARIABLES, VALUES), 0..8)) {
        let lines: String = variables.iter().map(|(name, value)| format!("{name}={value}\n")).collect();
        let step = "SLURM_PROCID=1\nSLURM_STEP_NUM_TASKS=4\nSLURM_STEP_NODELIST=a,b\nSLURM_STEP_TASKS_PER_NODE=2(x2)";
        fuzz::parse_everything(lines.as_bytes());
        fuzz::parse_everything(format!("{step}\n{lines}").as_bytes());
    }
}

#[test]
fn advertised_addresses_as_people_type_them() {
    let read = |text: &str| {
        let show =
            |it: crate::address::Advertised| it.ports.map_or(it.host.clone(), |ports| format!("{} {ports}", it.host));
        crate::address::parse_advertised(text).map(|all| all.into_iter().map(show).collect::<Vec<_>>().join("|")).ok()
    };
    for (text, expected) in [
        ("10.0.0.1", "10.0.0.1"),
        ("tcp://10.0.0.1:5000/", "10.0.0.1 5000-5000"),
        ("10.0.0.1:5000-5010, fd00::1 node-1,", "10.0.0.1 5000-5010|fd00::1|node-1"),
        ("[fd00::1],[fd00::2]:7-9,node-1:7", "fd00::1|fd00::2 7-9|node-1 7-7"),
    ] {
        assert_eq!(read(text).as_deref(), Some(expected), "{text}");
    }
    for text in [",", "0.0.0.0", "[::]:5", "10.0.0.1/24", "10.1", "a:0", "a:9-7", "a:70000", "fd00::1:7-9", "fe80::1%e"]
    {
        assert_eq!(read(text), None, "{text}");
    }
}
