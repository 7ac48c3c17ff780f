//! The shell process that runs a throwaway server, and outlives its owner to remove it.

use std::fs::{self, OpenOptions};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

/// A socket's whole path must fit in 104 bytes, and the folder and socket names take 32.
const LONGEST_PARENT: usize = 70;

/// How a server is stopped.
#[derive(Clone, Copy)]
pub(super) enum Stop {
    /// With a checkpoint.
    Clean,
    /// At once, so that the next start replays the WAL.
    Immediate,
}

pub(super) struct Keeper {
    shell: Child,
    dir: PathBuf,
    /// Postgres refuses to run as root, so root hands everything to this user and group.
    nobody: Option<(u32, u32)>,
}

impl Keeper {
    /// Starts the shell, which makes the private folder: the folder never exists without it.
    pub(super) fn spawn(bin_dir: &Path) -> io::Result<Self> {
        let nobody = match id(&["-u"])? {
            0 => Some((id(&["-u", "nobody"])?, id(&["-g", "nobody"])?)),
            _ => None,
        };
        let parent = std::path::absolute(std::env::temp_dir())
            .ok()
            .filter(|dir| dir.as_os_str().len() <= LONGEST_PARENT)
            .unwrap_or_else(|| "/tmp".into());

        let mut command = Command::new("/bin/sh");
        command
            .args(["-c", include_str!("keeper.sh"), "pgfleet-keeper"])
            .args([bin_dir, &parent])
            .current_dir("/")
            .env("LC_ALL", "C")
            // A signal to the owner's whole group, such as Ctrl-C, must not end the clean-up too.
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        if let Some((uid, gid)) = nobody {
            command.uid(uid).gid(gid);
        }
        let mut keeper = Self { shell: command.spawn()?, dir: PathBuf::new(), nobody };
        keeper.dir = keeper.reply()?.into();
        Ok(keeper)
    }

    pub(super) fn dir(&self) -> &Path {
        &self.dir
    }

    /// Writes a file that only the server's user can read, replacing any that is there.
    pub(super) fn write(&self, path: &Path, contents: &[u8]) -> io::Result<()> {
        let path = self.dir.join(path);
        if path.is_file() {
            fs::remove_file(&path)?;
        }
        let mut options = OpenOptions::new();
        let mut file = options.write(true).create_new(true).mode(0o600).open(path)?;
        if let Some((uid, gid)) = self.nobody {
            fchown(&file, Some(uid), Some(gid))?;
        }
        file.write_all(contents)
    }

    /// What `initdb` and the server have printed.
    pub(super) fn log(&self) -> io::Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(self.dir.join("log"))?).into_owned())
    }

    pub(super) fn initdb(&mut self, password: &str) -> io::Result<()> {
        self.write(Path::new("password"), password.as_bytes())?;
        if self.ask("init")? == 0 {
            return Ok(());
        }
        let user = match self.nobody {
            Some(_) => " as the user `nobody`, who must be able to read the binaries",
            None => "",
        };
        let log = self.log()?;
        Err(io::Error::other(format!("initdb failed{user}:\n{log}")))
    }

    /// Launches the server without waiting for it, and returns its pid.
    pub(super) fn launch(&mut self, port: u16) -> io::Result<u32> {
        self.ask(&format!("start {port}"))
    }

    pub(super) fn is_alive(&mut self) -> io::Result<bool> {
        Ok(self.ask("alive")? == 0)
    }

    /// Returns once the server is gone.
    pub(super) fn stop(&mut self, how: Stop) -> io::Result<()> {
        let request = match how {
            Stop::Clean => "stop INT",
            Stop::Immediate => "stop QUIT",
        };
        self.ask(request).map(drop)
    }

    fn ask(&mut self, request: &str) -> io::Result<u32> {
        let input = self.shell.stdin.as_mut().ok_or_else(gone)?;
        writeln!(input, "{request}").map_err(|_| gone())?;
        self.reply()?.parse().map_err(io::Error::other)
    }

    fn reply(&mut self) -> io::Result<String> {
        // The shell says one line at a time, so the buffer never holds any of the next.
        let output = self.shell.stdout.as_mut().ok_or_else(gone)?;
        BufReader::new(output).lines().next().ok_or_else(gone)?
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // `wait` first closes the shell's input, which is its cue to clean up.
        let _ = self.shell.wait();
    }
}

fn gone() -> io::Error {
    io::Error::other(
        "the throwaway Postgres's shell was killed, or could not make a temporary folder",
    )
}

fn id(arguments: &[&str]) -> io::Result<u32> {
    let failed = |cause: &str| io::Error::other(format!("`id {}`: {cause}", arguments.join(" ")));
    let output = Command::new("id").args(arguments).output();
    let output = output.map_err(|error| failed(&error.to_string()))?;
    let number = String::from_utf8_lossy(&output.stdout).trim().parse();
    number.map_err(|_| failed(String::from_utf8_lossy(&output.stderr).trim()))
}
