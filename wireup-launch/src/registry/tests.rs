use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};

use proptest::prelude::*;

use super::*;
use crate::tests::seeded;

const ADDRESSES: [SocketAddr; 1] = [SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 7)];

fn entry(job: &str, rank: u32) -> Entry<'_> {
    Entry {
        job,
        attempt: "",
        root: "r:1",
        rank: Some(Rank(rank)),
        size: 8,
        secret: Some(b"s\n"),
        addresses: &ADDRESSES,
    }
}

/// A place where the directory does not exist yet.
fn place() -> (tempfile::TempDir, PathBuf, RuntimeDir) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("jobs");
    (folder, path.clone(), RuntimeDir::At(path))
}

fn write_private(path: &Path, text: &str) {
    fs::write(path, text).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
}

#[test]
fn ranks_are_listed_by_job_until_they_are_dropped() {
    let (_folder, path, directory) = place();
    assert!(list(&directory).unwrap().is_empty());
    let other_root = Entry { root: "r:2", ..entry("a", 0) };
    let held = [entry("a", 5), entry("b", 0), entry("a", 2), other_root].map(|entry| register(&directory, &entry));

    let jobs = list(&directory).unwrap();
    let ranks = |job: &LocalJob| job.ranks().iter().map(|rank| rank.rank().unwrap().0).collect::<Vec<_>>();
    let found: Vec<_> = jobs.iter().map(|job| (job.job(), ranks(job))).collect();
    assert_eq!(found, [("a", vec![2, 5]), ("a", vec![0]), ("b", vec![0])]);
    assert_eq!((jobs[0].secret(), jobs[0].size()), (Some(&b"s\n"[..]), 8));
    assert_eq!((jobs[0].ranks()[0].addresses(), jobs[0].ranks()[0].pid()), (&ADDRESSES[..], process::id()));
    assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o700);
    assert!(fs::read_dir(&path).unwrap().all(|file| file.unwrap().metadata().unwrap().mode() & 0o777 == 0o600));

    drop(held);
    assert_eq!(fs::read_dir(&path).unwrap().count(), 0);
    assert!(register(&RuntimeDir::Off, &entry("a", 0)).is_none());
}

#[test]
fn stale_files_are_removed_and_nothing_else_is() {
    let (folder, path, directory) = place();
    let _live = register(&directory, &entry("live", 0)).unwrap();
    let record = Record::new(&entry("dead", 0));
    // Its pid is this very process, as it might be after pids have come round.
    write_private(&path.join("dead.rank"), &record.encode());
    write_private(&path.join("new.rank"), "");
    write_private(&path.join("notes.rank"), "someone's own file");
    write_private(&folder.path().join("target"), &record.encode());
    symlink(folder.path().join("target"), path.join("link.rank")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, path.join("fifo.rank"), Mode::RWXU).unwrap();
    let elsewhere = Record { network: "another".to_owned(), ..record.clone() }.encode();
    let _locks =
        [("later", record.encode().replace("rank 1", "rank 2")), ("elsewhere", elsewhere)].map(|(name, text)| {
            let path = path.join(format!("{name}.rank"));
            write_private(&path, &text);
            let file = File::open(path).unwrap();
            file.lock().unwrap();
            file
        });

    assert_eq!(list(&directory).unwrap().iter().map(LocalJob::job).collect::<Vec<_>>(), ["live"]);
    assert!(!path.join("dead.rank").exists());
    assert_eq!(fs::read_dir(&path).unwrap().count(), 7);
}

#[test]
fn each_job_has_one_speaker_and_one_that_has_died_is_replaced() {
    let (_folder, path, directory) = place();
    let [first, second, other] =
        [entry("a", 1), entry("a", 2), entry("b", 1)].map(|it| register(&directory, &it).unwrap());
    let offices = [&first, &other].map(Registration::elect_speaker);
    assert!(matches!(offices, [Some(Election::Won(_)), Some(Election::Won(_))]));
    assert!(matches!(second.elect_speaker(), Some(Election::Lost(addresses)) if addresses == ADDRESSES));
    assert_eq!(list(&directory).unwrap()[0].ranks().len(), 2);

    // A process that is killed loses its lock, and removes no name.
    std::mem::forget(offices);
    drop((first, other));
    assert!(matches!(second.elect_speaker(), Some(Election::Won(_))));
    list(&directory).unwrap();
    assert_eq!(fs::read_dir(&path).unwrap().count(), 1);
}

#[track_caller]
fn assert_refused(path: &Path) {
    let directory = RuntimeDir::At(path.to_owned());
    assert!(register(&directory, &entry("a", 0)).is_none());
    assert_eq!(list(&directory).unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(fs::read_dir(path).unwrap().count(), 0);
}

#[test]
fn a_link_or_a_directory_that_others_can_write_to_gets_no_secret() {
    let (folder, path, _) = place();
    DirBuilder::new().mode(0o700).create(&path).unwrap();
    symlink(&path, folder.path().join("link")).unwrap();
    assert_refused(&folder.path().join("link"));
    fs::set_permissions(&path, Permissions::from_mode(0o1777)).unwrap();
    assert_refused(&path);
}

#[test]
#[ignore = "needs root"]
fn another_users_directory_gets_no_secret() {
    let (_folder, path, _) = place();
    DirBuilder::new().mode(0o700).create(&path).unwrap();
    chown(&path, Some(65534), None).unwrap();
    assert_refused(&path);
}

#[test]
fn version_1_stays_readable() {
    let text = "wireup-rank 1\njob=a%20b\nattempt=\nroot=r:1\nsize=8\nsecret=s%0a\nrank=3\npid=9\nnetwork=n/1\n\
                address=127.0.0.1:7\nend\n";
    let record = Record { pid: 9, network: "n/1".to_owned(), ..Record::new(&entry("a b", 3)) };
    assert_eq!(record.encode(), text);
    assert_eq!(Record::decode(&text.replace("pid=", "later=key\npid=")), Some(record));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_record_is_read_back_whole_or_not_at_all(job in "(.|\nend\n){0,9}", secret: Option<Vec<u8>>, cut: prop::sample::Index) {
        let record = Record::new(&Entry { secret: secret.as_deref(), ..entry(&job, 1) });
        let text = record.encode();
        prop_assert_eq!(Record::decode(&text), Some(record));
        prop_assert_eq!(Record::decode(&text[..cut.index(text.len())]), None);
    }
}
