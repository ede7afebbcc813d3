//! Runs nvcc on one file, unless nothing that it read last time has changed.

use super::architectures::Architectures;
use super::tokens::Preprocessed;
use super::{KernelError, read, run, write};
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

pub struct Nvcc {
    pub program: PathBuf,
    pub architectures: Architectures,
    pub flags: Vec<OsString>,
}

pub struct Compiled {
    pub fatbin: PathBuf,
    pub preprocessed: Preprocessed,
    /// Each pass's PTX, and whether it has programmatic dependent launch.
    pub ptx: Vec<(String, bool)>,
    /// nvcc's own warnings.
    pub diagnostics: String,
}

impl Nvcc {
    /// Compiles `source`, whose stem is `stem`, in a `folder` of its own.
    pub fn compile(
        &self,
        source: &Path,
        stem: &str,
        folder: &Path,
    ) -> Result<Compiled, KernelError> {
        let mut command = Command::new(&self.program);
        command
            .args(["-fatbin", "-Xfatbin=-compress-all", "--keep", "--keep-dir"])
            .arg(folder)
            .args(self.architectures.flags())
            .args(&self.flags)
            .arg("-o")
            .arg(folder.join("image.fatbin"))
            .arg(source);
        let stamp = folder.join("stamp");
        if let Ok(last) = self.collect(stem, folder)
            && read(&stamp).is_ok_and(|stamp| stamp == self.fingerprint(&command, &last).0)
        {
            return Ok(last);
        }

        // A fresh folder has no stamp, so a failed run is never taken for a finished one.
        let _ = fs::remove_dir_all(folder);
        fs::create_dir_all(folder).map_err(KernelError::io(folder))?;
        let started = SystemTime::now();
        write(&folder.join("diagnostics"), &run(&mut command)?.stderr)?;
        let compiled = self.collect(stem, folder)?;
        let (fingerprint, newest_input) = self.fingerprint(&command, &compiled);
        if newest_input < Some(started) {
            write(&stamp, &fingerprint)?;
        }
        Ok(compiled)
    }

    fn collect(&self, stem: &str, folder: &Path) -> Result<Compiled, KernelError> {
        let kept = |pass: &str, extension: &str| match self.architectures.passes().len() {
            1 => read(&folder.join(format!("{stem}.{extension}"))),
            _ => read(&folder.join(format!("{stem}.compute_{pass}.{extension}"))),
        };
        let (newest, _) = self
            .architectures
            .passes()
            .next()
            .expect("there is always a PTX pass");
        Ok(Compiled {
            fatbin: folder.join("image.fatbin"),
            preprocessed: self
                .with_older_includes(Preprocessed::read(&kept(newest, "cpp1.ii")?), &kept)?,
            ptx: (self.architectures.passes())
                .map(|(pass, has_pdl)| Ok((kept(pass, "ptx")?, has_pdl)))
                .collect::<Result<_, KernelError>>()?,
            diagnostics: read(&folder.join("diagnostics"))?,
        })
    }

    /// Adds the headers that only the older passes include.
    fn with_older_includes(
        &self,
        mut newest: Preprocessed,
        kept: &impl Fn(&str, &str) -> Result<String, KernelError>,
    ) -> Result<Preprocessed, KernelError> {
        for (pass, _) in self.architectures.passes().skip(1) {
            let older = Preprocessed::read(&kept(pass, "cpp1.ii")?);
            newest.own_files.extend(older.own_files);
            newest.all_files.extend(older.all_files);
        }
        Ok(newest)
    }

    /// Describes the command and every file that it read, and gives the newest one's time.
    fn fingerprint(&self, command: &Command, compiled: &Compiled) -> (String, Option<SystemTime>) {
        let mut text = format!(
            "{command:?} {:?}\n",
            super::NVCC_VARIABLES.map(std::env::var_os)
        );
        let mut newest = None;
        for file in compiled
            .preprocessed
            .all_files
            .iter()
            .chain([&self.program])
        {
            let state = fs::metadata(file)
                .and_then(|m| Ok((m.modified()?, m.len())))
                .ok();
            newest = newest.max(state.map(|(modified, _)| modified));
            text += &format!("{file:?} {state:?}\n");
        }
        (text, newest)
    }
}
