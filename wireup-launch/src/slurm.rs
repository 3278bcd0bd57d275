//! What the variables of a Slurm step say about where its ranks are.

use wireup_core::{Error, PortRange};

use crate::channel::beacon::{self, Beacon};
use crate::environment::Environment;
use crate::errors::malformed;
use crate::hostfile::read_hosts;
use crate::nodelist::{HostList, expand_list};
use crate::values::parse_number;

/// Slurm numbers the batch script, the interactive shell and the like from here up.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;
const MAX_PLACED_RANKS: u32 = 1 << 20;

/// Whether `srun` started this. A batch script has `SLURM_PROCID` and `SLURM_NTASKS` too, but is one process.
pub(crate) fn is_step(env: &Environment) -> bool {
    let special = step_id(env).and_then(|id| id.parse::<i64>().ok()).is_some_and(|id| id as u32 >= FIRST_SPECIAL_STEP);
    env.has("SLURM_PROCID") && env.has("SLURM_STEP_NUM_TASKS") && !special
}

fn step_id(env: &Environment) -> Option<&str> {
    env.text("SLURM_STEP_ID").or(env.text("SLURM_STEPID"))
}

pub(crate) fn job_name(env: &Environment) -> String {
    let number = |text: Option<&str>| text.and_then(|text| text.parse::<u32>().ok()).unwrap_or(0);
    format!("slurm-{}.{}", number(env.text("SLURM_JOB_ID").or(env.text("SLURM_JOBID"))), number(step_id(env)))
}

pub(crate) fn attempt(env: &Environment) -> Option<String> {
    env.parse("SLURM_RESTART_COUNT", parse_number).ok()?.map(|count| count.to_string())
}

fn nodes(env: &Environment) -> Result<Option<Vec<String>>, Error> {
    env.parse("SLURM_STEP_NODELIST", |text| match expand_list(text) {
        Ok(nodes) if nodes.is_empty() => Err(malformed(text, "names no node")),
        nodes => nodes.map_err(|why| malformed(text, &why)),
    })
}

/// The ranks on this node.
pub(crate) fn local_ranks(env: &Environment) -> Option<Vec<usize>> {
    env.text("SLURM_GTIDS")?.split(',').map(|rank| rank.trim().parse().ok()).collect()
}

/// How to find rank 0 without PMI, given where [`expected_hosts`] puts the ranks.
pub(crate) fn beacon(env: &Environment, placed: &[String], ports: Option<PortRange>) -> Result<Option<Beacon>, Error> {
    let Some(nodes) = nodes(env)? else { return Ok(None) };
    let hosts = if nodes.len() == 1 || local_ranks(env).is_some_and(|ranks| ranks.contains(&0)) {
        vec!["127.0.0.1".to_owned()]
    } else {
        placed.first().map_or(nodes, |host| vec![host.clone()])
    };
    let step = format!("{}.{}", job_name(env), attempt(env).as_deref().unwrap_or("0"));
    Ok(Some(Beacon { step, hosts, range: ports.map_or(beacon::DEFAULT_PORTS, PortRange::ports) }))
}

/// The node of each rank. Slurm does not export that, so it is worked out from the distribution, and given up (`None`)
/// unless it agrees with what Slurm does export: how many ranks each node has, and which are on this one.
pub(crate) fn expected_hosts(env: &Environment, size: u32) -> Option<Vec<String>> {
    let nodes = nodes(env).ok()??;
    if size > MAX_PLACED_RANKS {
        return None;
    }
    let counts = match nodes.len() {
        1 => vec![size as usize],
        len => parse_counts(env.text("SLURM_STEP_TASKS_PER_NODE")?, len)?,
    };
    if counts.iter().sum::<usize>() != size as usize {
        return None;
    }
    let distribution = env.text("SLURM_DISTRIBUTION").unwrap_or("block").to_ascii_lowercase();
    let placement = match distribution.split([':', ',', '=']).next() {
        _ if nodes.len() == 1 => deal(&counts, usize::MAX),
        Some("cyclic") => deal(&counts, 1),
        Some("plane") => deal(&counts, env.text("SLURM_DIST_PLANESIZE")?.parse().ok().filter(|&plane| plane > 0)?),
        Some("arbitrary") => arbitrary(env, &nodes, &counts)?,
        _ => deal(&counts, usize::MAX),
    };
    if let Some(local) = local_ranks(env) {
        let here = *placement.get(*local.first()?)?;
        let misnamed = env.text("SLURMD_NODENAME").is_some_and(|name| name != nodes[here]);
        if misnamed || local.iter().any(|&rank| placement.get(rank) != Some(&here)) {
            return None;
        }
    }
    let mut hosts = HostList::default();
    placement.into_iter().try_for_each(|node| hosts.push(&nodes[node], 1)).ok()?;
    Some(hosts.into_names())
}

/// Reads `2(x3),1`, which has to cover exactly `nodes` nodes.
pub(crate) fn parse_counts(text: &str, nodes: usize) -> Option<Vec<usize>> {
    let mut counts = Vec::new();
    for item in text.split(',').map(str::trim) {
        let (count, times) = item.strip_suffix(')').and_then(|item| item.split_once("(x")).unwrap_or((item, "1"));
        let times = times.parse().ok().filter(|&times| times <= nodes - counts.len())?;
        counts.extend(std::iter::repeat_n(usize::from(count.parse::<u16>().ok()?), times));
    }
    (counts.len() == nodes).then_some(counts)
}

/// Deals ranks round the nodes, `hand` at a time, until each has its count. Returns the node of each rank.
fn deal(counts: &[usize], hand: usize) -> Vec<usize> {
    let mut open: Vec<(usize, usize)> = counts.iter().copied().enumerate().collect();
    let mut placement = Vec::new();
    while !open.is_empty() {
        open.retain_mut(|(node, left)| {
            placement.extend(std::iter::repeat_n(*node, hand.min(*left)));
            *left = left.saturating_sub(hand);
            *left > 0
        });
    }
    placement
}

/// The order is the user's. It is known here only if it came in a file that this node can read too.
fn arbitrary(env: &Environment, nodes: &[String], counts: &[usize]) -> Option<Vec<usize>> {
    let hosts = read_hosts(env.path("SLURM_HOSTFILE")?).ok()?;
    let index: std::collections::HashMap<&String, usize> = nodes.iter().zip(0..).collect();
    let mut left = counts.to_vec();
    let place = |host| {
        let node = *index.get(host)?;
        left[node] = left[node].checked_sub(1)?;
        Some(node)
    };
    hosts.get(..counts.iter().sum())?.iter().map(place).collect()
}
