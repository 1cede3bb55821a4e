//! `kvferry trace`: validates, decodes and draws a capture.

mod capture;
mod check;
mod report;
mod sessions;
mod sqlite;

use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::Failure;
use crate::failure::{print, say};
use capture::Capture;

/// How many problems are printed. More would hide the first, which usually explains the rest.
const PROBLEMS_SHOWN: usize = 20;

#[derive(clap::Subcommand)]
#[command(after_help = "\
Examples:
  kvferry run --prefill tp=2 --decode tp=4 --requests 100 --capture capture
  kvferry trace check capture
  kvferry trace report capture -o report.html")]
pub(crate) enum Command {
    /// Check the request context, the joins between ranks, the order of events and the bytes
    #[command(after_help = "\
Examples:
  kvferry trace check capture
  kvferry trace check capture --json")]
    Check {
        /// A folder that `run --capture` wrote
        dir: PathBuf,
        /// Print only JSON
        #[arg(long)]
        json: bool,
    },
    /// Decode a capture into SQLite tables
    #[command(after_help = "\
Examples:
  kvferry trace sqlite capture
  kvferry trace sqlite capture -o sessions.sqlite")]
    Sqlite(Conversion),
    /// Write one self-contained HTML page of waterfalls, percentiles and the slowest requests
    #[command(after_help = "\
Examples:
  kvferry trace report capture
  kvferry trace report capture -o slow.html")]
    Report(Conversion),
}

#[derive(clap::Args)]
pub(crate) struct Conversion {
    /// A folder that `run --capture` wrote
    dir: PathBuf,
    /// The file to write or replace [default: trace.sqlite or report.html, in DIR]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub(crate) fn run(command: Command) -> Result<(), Failure> {
    match command {
        Command::Check { dir, json } => run_check(&Capture::read(&dir)?, json),
        Command::Sqlite(conversion) => conversion.run("trace.sqlite", sqlite::write),
        Command::Report(conversion) => conversion.run("report.html", report::write),
    }
}

fn run_check(capture: &Capture, json: bool) -> Result<(), Failure> {
    let sessions = sessions::index(capture);
    let problems = check::problems(capture, &sessions);
    let (streams, sessions, valid) =
        (capture.streams.len(), sessions.all.len(), problems.is_empty());
    if json {
        print(
            serde_json::json!({ "valid": valid, "streams": streams, "sessions": sessions, "problems": problems }),
        )?;
    } else if valid {
        print(format_args!("valid: {sessions} sessions in {streams} streams"))?;
    }
    problems.iter().take(PROBLEMS_SHOWN).for_each(say);
    match problems.len() {
        0 => Ok(()),
        1 => Err(Failure::Transfer("the capture has 1 problem".into())),
        count => Err(Failure::Transfer(format!("the capture has {count} problems"))),
    }
}

type Writer = fn(&Capture, &Path) -> Result<(), Box<dyn std::error::Error>>;

impl Conversion {
    /// The file appears whole or not at all.
    fn run(self, default_name: &str, write: Writer) -> Result<(), Failure> {
        let capture = Capture::read(&self.dir)?;
        let path = self.output.unwrap_or_else(|| self.dir.join(default_name));
        let refuse = |reason: &dyn std::fmt::Display| {
            Failure::Input(format!(
                "cannot write {}: {reason}; name another with -o",
                path.display()
            ))
        };
        if capture::is_stream(&path) {
            return Err(refuse(&"it is named like a rank's stream"));
        }
        if path.metadata().is_ok_and(|found| !found.is_file()) {
            return Err(refuse(&"it is not a regular file"));
        }
        if let Some(first) = check::problems(&capture, &sessions::index(&capture)).first() {
            say(format_args!(
                "note: the result may be incomplete; see `kvferry trace check`: {first}"
            ));
        }
        let folder =
            path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref());
        let temp_file = new_temp_file(folder).map_err(|error| refuse(&error))?;
        write(&capture, temp_file.path()).map_err(|error| refuse(&error))?;
        temp_file.persist(&path).map_err(|error| refuse(&error))?;
        print(path.display())
    }
}

/// Creates a temporary file with the mode that the umask gives any other file.
fn new_temp_file(folder: &Path) -> std::io::Result<NamedTempFile> {
    use std::os::unix::fs::PermissionsExt;
    tempfile::Builder::new().permissions(std::fs::Permissions::from_mode(0o666)).tempfile_in(folder)
}
