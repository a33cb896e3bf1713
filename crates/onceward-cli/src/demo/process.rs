//! The demo's child processes. Each is this program again, playing one part.

use std::ffi::OsString;
use std::io::{self, BufReader, Read};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::service::{read_line, send};

/// A child, which is killed when this is dropped.
pub(super) struct Process(Child);

impl Process {
    /// Starts a part, and sends it `input`. The store is not among its arguments, where all could see a password.
    pub(super) fn start(
        this_program: &[OsString],
        store: &str,
        args: &[&str],
        input: &impl Serialize,
    ) -> io::Result<Self> {
        let (program, leading) =
            this_program.split_first().ok_or_else(|| io::Error::other("this program cannot find itself"))?;
        let mut command = Command::new(program);
        command
            .args(leading)
            .arg("demo-part")
            .args(args)
            .env("ONCEWARD_STORE", store)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let process = Self(command.spawn()?);
        process.0.stdin.as_ref().map_or(Ok(()), |stdin| send(stdin, input))?;
        Ok(process)
    }

    pub(super) fn id(&self) -> u32 {
        self.0.id()
    }

    pub(super) fn output(&mut self) -> io::Result<BufReader<ChildStdout>> {
        self.0.stdout.take().map(BufReader::new).ok_or_else(|| io::ErrorKind::NotConnected.into())
    }

    pub(super) fn exit_status(&mut self) -> io::Result<Option<ExitStatus>> {
        self.0.try_wait()
    }

    /// Sends SIGKILL, and waits until the child is gone.
    pub(super) fn kill(&mut self) -> io::Result<ExitStatus> {
        self.0.kill()?;
        self.0.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill().ok();
    }
}

/// In a child: reads what the parent sent, and arranges to exit when the parent does, however it does.
pub(super) fn input<T: DeserializeOwned>() -> io::Result<T> {
    let input = read_line(&mut io::stdin().lock())?;
    std::thread::spawn(|| {
        io::stdin().read_to_end(&mut Vec::new()).ok();
        std::process::exit(1)
    });
    Ok(input)
}
