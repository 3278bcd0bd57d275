//! Ranks that are described by variables alone.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use serde_json::json;

use crate::common::{Launch, Port, WIREUP, finish_all, wireup};
use crate::{assert_passed, assert_wired};

fn check(variables: &[(&str, &str)]) -> Command {
    let mut command = wireup("check --json");
    command.envs(variables.iter().copied());
    command
}

#[test]
fn ranks_meet_however_each_spells_the_root() {
    let port = Port::reserve_at("[::1]:0");
    let (number, address) = (port.number().to_string(), port.address());
    let ranks = [
        check(&[("RANK", "0"), ("MASTER_ADDR", "::1"), ("MASTER_PORT", &number), ("WIREUP_ROOT", "")]),
        check(&[("RANK", " 1\r"), ("MASTER_ADDR", "[::1]\r"), ("MASTER_PORT", &format!(" {number}\r"))]),
        check(&[("RANK", "2"), ("WIREUP_ROOT", &format!("tcp://{address}")), ("WIREUP_TRANSPORT", "TCP")]),
    ];
    let finished = finish_all(ranks.map(|mut rank| rank.env("WORLD_SIZE", "3").start()));
    let lines: Vec<_> = finished.into_iter().map(|rank| rank.expect(0).json()).collect();
    assert_wired(&lines, 3, "RANK and WORLD_SIZE");
}

#[test]
fn wrong_settings_exit_2_with_the_reason() {
    let ranked = [("RANK", "0"), ("WORLD_SIZE", "2")];
    let cases: [(&[_], _); 3] = [
        (&[("WIREUP_ROOT", "::1:29500")], "WIREUP_ROOT=\"::1:29500\" is ambiguous"),
        (&[("MASTER_ADDR", "localhost"), ("MASTER_PORT", "tcp://127.0.0.1:8000")], "Kubernetes sets this variable"),
        (&[], "one of 2 ranks (according to RANK and WORLD_SIZE), but they have no way to meet"),
    ];
    for (variables, reason) in cases {
        wireup("check").envs(ranked).envs(variables.iter().copied()).finish().expect(2).says(reason);
    }
    let batch_script = [("SLURM_PROCID", "0"), ("SLURM_NTASKS", "8")];
    wireup("check").envs(batch_script).finish().expect(2).says("start it with srun");
}

#[test]
fn a_misspelt_variable_draws_a_warning() {
    let mut alone = check(&[("WIREUP_RANK", "0"), ("WIREUP_SIZE", "1"), ("WIREUP_TIMOUT", "5")]);
    alone
        .finish()
        .expect(0)
        .says("WIREUP_TIMOUT is not a setting of wireup and is ignored; did you mean WIREUP_TIMEOUT?");
}

#[test]
fn a_host_file_names_the_host_of_a_rank_that_never_came() {
    let (port, folder) = (Port::reserve(), tempfile::tempdir().unwrap());
    let file = folder.path().join("hosts");
    std::fs::write(&file, "alpha slots=1\r\nbeta slots=1\r\n").unwrap();
    let mut root = check(&[("WIREUP_TIMEOUT", "1s")]);
    let finished = root.rank(0, 2, &port.address()).env("WIREUP_HOSTFILE", file).finish().expect(1);
    assert_eq!(finished.says("rank 1 (host beta)").json()["blamed"], json!([1]));
}

#[test]
fn a_script_under_wireup_run_starts_one_program_after_another() {
    // Both use one address, so the first root has to be gone before the second program looks for its own.
    let folder = tempfile::tempdir().unwrap();
    let gone = "{ [ $WIREUP_RANK != 0 ] || touch gone; until [ -e gone ]; do sleep 0.05; done; }";
    let script = format!("{WIREUP} check --json && {gone} && {WIREUP} check --json");
    assert_passed(wireup("run -n 3 -- sh -c").arg(script).current_dir(&folder).finish(), 2, 3, "WIREUP_RANK");
}

#[test]
fn a_pmi_server_that_has_died_or_never_answers_gives_an_error() {
    for (dies, reason) in [(true, "closed the connection"), (false, "did not answer in time")] {
        let (server, client) = UnixStream::pair().unwrap();
        let _held = if dies { server.shutdown(std::net::Shutdown::Both).ok().and(None) } else { Some(server) };
        let mut rank = check(&[("PMI_RANK", "1"), ("PMI_SIZE", "2"), ("PMI_FD", "0"), ("WIREUP_TIMEOUT", "1s")]);
        let output = rank.stdin(OwnedFd::from(client)).output().unwrap();
        let line: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(json!([output.status.code(), line["code"], line["blamed"]]), json!([1, "launcher", []]), "{line}");
        assert!(line["error"].as_str().unwrap().contains(reason), "{line}");
    }
}
