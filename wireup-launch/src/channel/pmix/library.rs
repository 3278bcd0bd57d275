//! Where libpmix may be, and what to say when none will do.

use std::path::PathBuf;

use crate::environment::Environment;

/// What is known of the library that this rank needs.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Wanted {
    /// `WIREUP_PMIX_LIBRARY`.
    pub(super) path: Option<PathBuf>,
    server_version: Option<String>,
    /// Whether the launcher is that of Open MPI 4 or older.
    under_orte: bool,
}

impl Wanted {
    pub(super) fn new(env: &Environment) -> Wanted {
        Wanted {
            path: env.path("WIREUP_PMIX_LIBRARY").map(Into::into),
            server_version: env.text("PMIX_VERSION").map(wireup_core::printable),
            under_orte: env.names().any(|name| name.starts_with("OMPI_MCA_orte_")),
        }
    }

    /// The loader's search path, then beside the launcher: an Open MPI in a prefix of its own may bring a libpmix.
    pub(super) fn places(&self) -> Vec<PathBuf> {
        if let Some(path) = &self.path {
            return vec![path.clone()];
        }
        let launcher = std::fs::read_link(format!("/proc/{}/exe", std::os::unix::process::parent_id())).ok();
        let prefix = launcher.as_deref().and_then(|program| program.parent()?.parent());
        let beside =
            prefix.into_iter().flat_map(|prefix| ["lib", "lib64"].map(|lib| prefix.join(lib).join("libpmix.so.2")));
        ["libpmix.so.2", "libpmix.so"].into_iter().map(PathBuf::from).chain(beside).collect()
    }

    /// The remedy when no library was found, or the one that was cannot talk to the server.
    pub(crate) fn how_to_get_one(&self) -> String {
        let version = self.server_version.as_ref().map(|version| format!(" (the server has PMIx {version})"));
        let remedy = match self.under_orte {
            true => {
                "install one (libpmix2, pmix) and, if it is not found, name it in WIREUP_PMIX_LIBRARY: Open MPI 4 \
                 often has its PMIx built in, where no other program can load it"
            }
            false => "set WIREUP_PMIX_LIBRARY to its path",
        };
        format!("{remedy}{}", version.unwrap_or_default())
    }
}
