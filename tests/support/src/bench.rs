//! Chooses cases by prefix, times them, and prints a line of JSON for each.

use cuda_replay::{Device, Result, Stream};
use serde_json::Value;
use std::ffi::OsStr;
use std::process::{Command, Stdio};
use std::time::Instant;

const WARM_UPS: usize = 3;

/// One benchmark program's run, on the first GPU.
pub struct Bench {
    device: Device,
    prefix: String,
}

impl Bench {
    /// Takes the prefix of the cases to run from the command line.
    pub fn from_args() -> Result<Self> {
        let prefix = std::env::args()
            .skip(1)
            .find(|argument| !argument.starts_with("--"));
        Ok(Self {
            device: Device::new(0)?,
            prefix: prefix.unwrap_or_default(),
        })
    }

    /// The GPU that is named in each line.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Whether to run `case`.
    pub fn wants(&self, case: &str) -> bool {
        case.starts_with(&self.prefix)
    }

    /// Whether any case that starts with `group` can be wanted, so that set-up can be skipped.
    pub fn wants_group(&self, group: &str) -> bool {
        self.wants(group) || self.prefix.starts_with(group)
    }

    /// Prints a case's line. A peer that is not installed has a name and no time.
    pub fn report(&self, case: &str, us: f64, baseline: &str, baseline_us: Option<f64>) {
        self.report_with(case, us, baseline, baseline_us, &[]);
    }

    /// Prints a case's line with further figures, such as `("floor_us", 3.2)`.
    pub fn report_with(
        &self,
        case: &str,
        us: f64,
        baseline: &str,
        baseline_us: Option<f64>,
        more: &[(&str, f64)],
    ) {
        let rounded = |figure: f64| Value::from((figure * 1e3).round() / 1e3);
        let fields = [
            ("case", case.into()),
            ("gpu", self.device.properties().name.as_str().into()),
            ("us", rounded(us)),
            ("baseline", baseline.into()),
            ("baseline_us", baseline_us.map_or(Value::Null, rounded)),
        ];
        let fields: Vec<String> = (fields.into_iter())
            .chain(more.iter().map(|&(name, figure)| (name, rounded(figure))))
            .map(|(name, value)| format!("{}: {value}", Value::from(name)))
            .collect();
        println!("{{{}}}", fields.join(", "));
    }
}

/// The median of `samples` calls of `measure`, after a few that warm up.
pub fn median_of<E>(samples: usize, mut measure: impl FnMut() -> Result<f64, E>) -> Result<f64, E> {
    let all: Result<Vec<f64>, E> = (0..WARM_UPS + samples).map(|_| measure()).collect();
    let mut timed = all?.split_off(WARM_UPS);
    timed.sort_by(f64::total_cmp);
    Ok(timed[samples / 2])
}

/// The microseconds that one call of `work` takes on the host's clock.
pub fn elapsed_us<E>(work: impl FnOnce() -> Result<(), E>) -> Result<f64, E> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64() * 1e6)
}

/// The median microseconds of GPU time for what `submit` queues, such as a graph's launch.
///
/// An untimed call runs ahead of each timed one, so that the GPU is not left waiting for the host.
pub fn median_gpu_us(
    stream: &mut Stream,
    samples: usize,
    mut submit: impl FnMut(&mut Stream) -> Result<()>,
) -> Result<f64> {
    median_of(samples, || {
        submit(stream)?;
        let start = stream.timing_mark()?;
        submit(stream)?;
        let end = stream.timing_mark()?;
        end.synchronize()?;
        Ok(end.elapsed_since(&start)?.as_secs_f64() * 1e6)
    })
}

/// The lines of JSON that a peer's script prints, or none on a machine with no Python.
pub fn python_lines(script: &str, arguments: &[impl AsRef<OsStr>]) -> Vec<Value> {
    let mut python = Command::new("python3");
    python
        .args(["-c", script])
        .args(arguments)
        .stderr(Stdio::inherit());
    let printed = python
        .output()
        .map(|output| output.stdout)
        .unwrap_or_default();
    (String::from_utf8_lossy(&printed).lines())
        .filter_map(|line| serde_json::from_str(line).ok())
        .collect()
}
