//! Reads a rank's place in its job from the variables that launchers set.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use kvferry_actors::limits;

use super::GroupError;
use super::rendezvous::GroupAddress;
use crate::environment::variable;

/// Slurm names no port, so the job and step pick one of these.
const SLURM_PORTS: (u64, u64) = (20_000, 10_000);

/// Nothing reserves a port that is only worked out, so rank 0 takes the first free one of this many.
const CANDIDATE_PORTS: u64 = 4;
const RESTARTS: &str = "TORCHELASTIC_RESTART_COUNT";

struct Launcher {
    rank: &'static str,
    size: &'static str,
    /// Ranks on this host, or for Slurm the count for each host.
    local_size: &'static str,
    /// The variables that together distinguish two jobs on one host.
    job: &'static [&'static str],
}

/// Innermost first: `torchrun` and `mpirun` often run under `srun`, and ours under any of them.
const LAUNCHERS: [Launcher; 5] = [
    Launcher { rank: "KVFERRY_RANK", size: "KVFERRY_WORLD_SIZE", local_size: "", job: &[] },
    Launcher {
        rank: "RANK",
        size: "WORLD_SIZE",
        local_size: "LOCAL_WORLD_SIZE",
        job: &["MASTER_PORT", RESTARTS],
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
    },
    Launcher { rank: "PMI_RANK", size: "PMI_SIZE", local_size: "MPI_LOCALNRANKS", job: &[] },
    Launcher {
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        local_size: "SLURM_STEP_TASKS_PER_NODE",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

#[derive(Debug, PartialEq)]
pub(super) struct Membership {
    pub(super) rank: u32,
    pub(super) size: u32,
    pub(super) job: String,
    /// Where rank 0 may listen. A group of one ignores an error here.
    pub(super) candidates: Result<Vec<GroupAddress>, GroupError>,
}

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

impl Membership {
    pub(super) fn from_environment() -> Result<Option<Self>, GroupError> {
        Self::read(&variable)
    }

    fn read(variables: Variables<'_>) -> Result<Option<Self>, GroupError> {
        let present = |launcher: &&Launcher| {
            // `srun --mpi=pmi2` sets PMI's rank too, but not MPICH's and Intel MPI's own variable.
            let is_slurms = launcher.rank == "PMI_RANK"
                && variables("SLURM_STEP_NUM_TASKS").is_some()
                && variables(launcher.local_size).is_none();
            variables(launcher.rank).is_some() && variables(launcher.size).is_some() && !is_slurms
        };
        let Some(launcher) = LAUNCHERS.iter().find(present) else { return Ok(None) };
        let size = number(variables, launcher.size, 1, limits::RANKS as u64)? as u32;
        let rank = number(variables, launcher.rank, 0, u64::from(size) - 1)? as u32;
        let one_host = variables(launcher.local_size) == Some(size.to_string());
        // Each host's `torchrun` counts its own restarts.
        let part = |&name: &&str| {
            variables(name).map(|it| if name == RESTARTS && !one_host { "0".into() } else { it })
        };
        let proxy =
            (launcher.rank == "PMI_RANK" && one_host).then(|| pmi_proxy(variables)).flatten();
        let job = Vec::from_iter(launcher.job.iter().filter_map(part).chain(proxy)).join("-");
        let candidates = match variables("KVFERRY_GROUP_ADDR") {
            Some(given) => Ok(vec![match given.strip_prefix('@') {
                Some(name) => GroupAddress::Local(name.into()),
                None => GroupAddress::Network(given),
            }]),
            None if one_host && !job.is_empty() => {
                Ok(vec![GroupAddress::Local(job.chars().rev().take(80).collect())])
            }
            // Ranks that cannot name their job would join another's on the next port.
            None => {
                across_hosts(variables, launcher, if job.is_empty() { 1 } else { CANDIDATE_PORTS })
            }
        };
        Ok(Some(Self { rank, size, job, candidates }))
    }
}

/// MPICH's variables name no job, but one process on each host makes all of its ranks' sockets.
fn pmi_proxy(variables: Variables<'_>) -> Option<String> {
    let Some(descriptor) = variables("PMI_FD") else { return variables("PMI_PORT") };
    let descriptor = descriptor.parse().ok().filter(|&number| number >= 0)?;
    // SAFETY: the launcher left it open for this process, and it is only asked about. If it has been
    // closed since, the call fails or describes another socket.
    let socket = unsafe { BorrowedFd::borrow_raw(descriptor) };
    Some(format!("pmi{}", rustix::net::sockopt::socket_peercred(socket).ok()?.pid))
}

pub(super) fn timeout() -> Result<Option<Duration>, GroupError> {
    const NAME: &str = "KVFERRY_GROUP_TIMEOUT";
    let seconds = variable(NAME).map(|_| number(&variable, NAME, 1, limits::TIMEOUT.as_secs()));
    Ok(seconds.transpose()?.map(Duration::from_secs))
}

fn across_hosts(
    variables: Variables<'_>,
    launcher: &Launcher,
    count: u64,
) -> Result<Vec<GroupAddress>, GroupError> {
    let slurm_hosts = variables("SLURM_STEP_NODELIST").filter(|_| launcher.rank == "SLURM_PROCID");
    let (host, port) = match (variables("MASTER_ADDR"), slurm_hosts) {
        // PyTorch's own store listens on `MASTER_PORT`, so we take the next port.
        (Some(host), None) => (host, number(variables, "MASTER_PORT", 1, 65_534)? + 1),
        (_, Some(hosts)) => {
            let id = |name| number(variables, name, 0, u32::MAX.into());
            let pick = id("SLURM_JOB_ID")? * 97 + id("SLURM_STEP_ID")?;
            (first_host(&hosts), SLURM_PORTS.0 + pick % SLURM_PORTS.1)
        }
        (None, None) => {
            return Err(GroupError::Environment(
                "nothing says where rank 0 is; set KVFERRY_GROUP_ADDR on every rank to its host \
                 and a free port, as with Open MPI's `-x KVFERRY_GROUP_ADDR=host:29400` or \
                 MPICH's `-genv KVFERRY_GROUP_ADDR host:29400`"
                    .into(),
            ));
        }
    };
    let bare_ipv6 = host.contains(':') && !host.starts_with('[');
    let host = if bare_ipv6 { format!("[{host}]") } else { host };
    let ports = port..(port + count).min(1 << 16);
    Ok(ports.map(|port| GroupAddress::Network(format!("{host}:{port}"))).collect())
}

/// The first of a Slurm host list, such as `gpu[03-05,9],login1`.
fn first_host(hosts: &str) -> String {
    let (mut host, mut rest) = (String::new(), hosts);
    while let Some((before, inside)) =
        rest.split_once('[').filter(|(start, _)| !start.contains(','))
    {
        let (ranges, after) = inside.split_once(']').unwrap_or((inside, ""));
        host.extend([before, ranges.split(['-', ',']).next().unwrap_or_default()]);
        rest = after;
    }
    host + rest.split(',').next().unwrap_or_default()
}

fn number(variables: Variables<'_>, name: &str, least: u64, most: u64) -> Result<u64, GroupError> {
    let text = variables(name).unwrap_or_default();
    text.parse().ok().filter(|number| (least..=most).contains(number)).ok_or_else(|| {
        GroupError::Environment(format!("{name} is `{text}`; set it to between {least} and {most}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLURM: &str = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=16 SLURM_STEP_TASKS_PER_NODE=8(x2) \
                         SLURM_JOB_ID=100 SLURM_STEP_ID=2 SLURM_STEP_NODELIST=gpu[03-04]";
    const TORCHRUN: &str = "RANK=3 WORLD_SIZE=8 MASTER_ADDR=gpu03 MASTER_PORT=29500";

    fn membership(settings: &str) -> Result<Membership, GroupError> {
        let pairs = || settings.split_whitespace().filter_map(|pair| pair.split_once('='));
        let lookup = |name: &str| pairs().rfind(|pair| pair.0 == name).map(|pair| pair.1.into());
        Membership::read(&lookup).map(Option::unwrap)
    }

    fn read(settings: &str) -> Result<(u32, u32, GroupAddress), GroupError> {
        let Membership { rank, size, candidates, .. } = membership(settings)?;
        Ok((rank, size, candidates?.remove(0)))
    }

    #[test]
    fn the_innermost_launcher_names_the_rank_and_the_venue() {
        let at = |name: &str| GroupAddress::Network(name.into());
        assert_eq!(read(SLURM), Ok((5, 16, at("gpu03:29702"))));
        assert_eq!(read(&format!("{SLURM} {TORCHRUN}")), Ok((3, 8, at("gpu03:29501"))));
        assert_eq!(read(&format!("{TORCHRUN} MASTER_ADDR=::1")), Ok((3, 8, at("[::1]:29501"))));
        assert_eq!(read(&format!("{SLURM} KVFERRY_GROUP_ADDR=a:1")), Ok((5, 16, at("a:1"))));
        let pmi = format!("{SLURM} PMI_RANK=1 PMI_SIZE=2 KVFERRY_GROUP_ADDR=a:1");
        assert_eq!(read(&pmi), Ok((5, 16, at("a:1"))));
        assert_eq!(read(&format!("{pmi} MPI_LOCALNRANKS=1")), Ok((1, 2, at("a:1"))));
    }

    #[test]
    fn jobs_on_one_host_need_no_port_and_stay_apart() {
        let group_address =
            |more| read(&format!("{SLURM} SLURM_STEP_TASKS_PER_NODE=16 {more}")).unwrap().2;
        assert!(matches!(group_address(""), GroupAddress::Local(_)));
        assert_ne!(group_address(""), group_address("SLURM_STEP_ID=3"));
    }

    #[test]
    fn only_ranks_that_can_name_their_job_try_further_ports() {
        let ports = |settings| membership(settings).unwrap().candidates.unwrap().len();
        let nameless = "PMI_RANK=0 PMI_SIZE=2 MASTER_ADDR=a MASTER_PORT=1";
        assert_eq!([TORCHRUN, SLURM, nameless].map(ports), [4, 4, 1]);
    }

    #[test]
    fn a_batch_script_is_not_a_rank() {
        let batch =
            |name: &str| ["SLURM_PROCID", "SLURM_NTASKS"].contains(&name).then(|| "4".into());
        assert_eq!(Membership::read(&batch), Ok(None));
    }

    #[test]
    fn bad_variables_are_named() {
        for (settings, named) in [
            ("RANK=8 WORLD_SIZE=8", "RANK is `8`"),
            ("RANK=0 WORLD_SIZE=0", "WORLD_SIZE is `0`"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a", "MASTER_PORT"),
            ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2", "KVFERRY_GROUP_ADDR"),
        ] {
            assert!(read(settings).unwrap_err().to_string().contains(named), "{settings}");
        }
    }

    #[test]
    fn host_lists_give_their_first_host() {
        let lists = ["a", "a,b[1-2]", "n[007,9-11],m", "r[1-2]n[3-4]x,y", "n["];
        assert_eq!(lists.map(first_host), ["a", "a", "n007", "r1n3x", "n"]);
    }
}
